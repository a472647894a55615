//! The public API, on files that Python wrote.

use std::path::PathBuf;

use safetensors::SafeTensors;

use crate::{Bags, ElementType, Error, Pooling, Tables};

fn stored(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../tests/formats", name].iter().collect()
}

/// The 6 x 5 weights of table "user", as PyTorch held them.
fn users() -> Vec<f32> {
    let file = std::fs::read(stored("checkpoint-v1-values.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let tensor = tensors.tensor("bags.embedding_bags.user.weight").unwrap();
    tensor.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

#[test]
fn threads_look_up_a_checkpoint_and_its_exports() {
    let weights = users();
    let row = |id: usize| &weights[5 * id..][..5];
    for (name, element_type, error) in [
        ("checkpoint-v1", ElementType::Float32, 0.0),
        ("export-v1.safetensors", ElementType::Float32, 0.0),
        ("export-v1-int8.safetensors", ElementType::Int8, 0.003),
        ("export-v1-int4.safetensors", ElementType::Int4, 0.05),
    ] {
        let tables = Tables::open(stored(name)).unwrap();
        tables.verify().unwrap();
        let table = tables.get("user").unwrap();
        assert_eq!((table.rows(), table.columns(), table.element_type()), (6, 5, element_type));
        let look_up = |id: usize| {
            let (ids, mut found) = ([5, id as i64], [f32::NAN; 20]);
            table.sequence(&ids, &mut found[..10]).unwrap();
            table.pooled(Bags::new(&ids, &[0, 2]), Pooling::Mean, &mut found[10..]).unwrap();
            let mean = row(5).iter().zip(row(id)).map(|(a, b)| (a + b) / 2.0);
            let expected = [row(5), row(id), &[0.0; 5]].concat().into_iter().chain(mean);
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= error), "{name}");
        };
        std::thread::scope(|scope| (0..6).for_each(|id| drop(scope.spawn(move || look_up(id)))));
    }
}

#[test]
fn a_bad_look_up_writes_nothing() {
    let tables = Tables::open(stored("checkpoint-v1")).unwrap();
    let (table, mut output) = (tables.get("user").unwrap(), [7.0; 10]);
    let bags = Bags::new(&[1, 2], &[1, 1]);
    let outcomes = [
        table.sequence(&[0, 6], &mut output),
        table.sequence(&[0, i64::MIN], &mut output),
        table.sequence(&[0], &mut output),
        table.pooled(Bags::new(&[1, 2], &[u32::MAX, 3]), Pooling::Sum, &mut output),
        table.pooled(bags.with_weights(&[1.0]), Pooling::Sum, &mut output),
    ];
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Batch(_)))));
    assert_eq!(output, [7.0; 10]);
    assert!(matches!(Tables::open(stored("plan-v1.json")), Err(Error::Checkpoint(_))));
}
