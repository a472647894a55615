//! Serves a checkpoint or an export from several threads:
//! `cargo run --release --example serve -- PATH [ID]...`

use std::error::Error;
use std::process::ExitCode;

use shardwright::{Bags, Pooling, Table, Tables};

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let tables = Tables::open(arguments.next().ok_or("usage: serve PATH [ID]...")?)?;
    let ids: Vec<i64> = arguments.map(|id| id.parse()).collect::<Result<_, _>>()?;
    let ids = if ids.is_empty() { &[0] } else { &ids[..] };

    std::thread::scope(|scope| {
        let threads: Vec<_> = tables.iter().map(|t| (t, scope.spawn(|| answer(t, ids)))).collect();
        for (table, thread) in threads {
            println!("{table:?}\n  {:?}", thread.join().expect("a look-up never panics")?);
        }
        Ok(())
    })
}

/// Looks the ids up as the model did: as one bag, or as a sequence.
fn answer(table: &Table, ids: &[i64]) -> Result<Vec<f32>, shardwright::Error> {
    let pooling: Option<Pooling> = table.pooling();
    let mut output = vec![0.0; table.columns() * if pooling.is_some() { 1 } else { ids.len() }];
    match pooling {
        Some(pooling) => table.pooled(Bags::new(ids, &[ids.len() as u32]), pooling, &mut output)?,
        None => table.sequence(ids, &mut output)?,
    }
    Ok(output)
}
