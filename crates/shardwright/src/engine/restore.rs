//! A load: each rank reads the saved tiles that meet its own. It reads them twice, first only to
//! check them, so that a damaged checkpoint changes nothing and no second copy is ever held.

use std::collections::HashMap;

use serde::Serialize;

use super::Engine;
use crate::checkpoint::{Block, Checkpoint, SavedTable};
use crate::digest::digest;
use crate::error::{Error, Result, ensure};
use crate::layout::{Device, Rect};
use crate::peers::Operation;
use crate::store::Area;
use crate::table::{Optimizer, Table};

pub struct LoadRequest<'a> {
    pub checkpoint: &'a Checkpoint,
    /// For each table, the key of its weights in a state dict.
    pub keys: Vec<String>,
    pub strict: bool,
}

/// What a load does with each table.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Matching {
    /// For each of the model's tables.
    pub sources: Vec<Option<Source>>,
    /// Each way in which the model will differ from the checkpoint.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Source {
    /// Among the checkpoint's tables.
    pub table: usize,
    /// Whether the optimizer's state and its step count come along.
    pub with_state: bool,
}

impl Engine {
    /// Collective. Checks that the checkpoint fits, and every byte that [`restore`](Self::restore)
    /// will read. It changes nothing.
    pub fn check_load(&mut self, request: Result<LoadRequest<'_>>) -> Result<Matching> {
        let general = self.operation("a load", Error::Checkpoint);
        let describe = &|fact| match fact {
            0 => (general.describe)(fact),
            1 => "the checkpoint that it found".to_owned(),
            _ => "its strict argument".to_owned(),
        };
        let mut facts = general.facts.clone();
        facts.extend(request.iter().flat_map(|request| {
            [digest(&request.checkpoint.manifest.checksum), u64::from(request.strict)]
        }));
        let operation = Operation { name: general.name.clone(), facts, describe, ..general };
        let request = self.peers.agree(&operation, request)?;
        let checked =
            match_tables(&self.tables, &request, self.for_inference).and_then(|matching| {
                self.read_tiles(request.checkpoint, &matching, false)?;
                Ok(matching)
            });
        self.peers.agree(&operation, checked)
    }

    /// Collective. Loads what [`check_load`](Self::check_load) has checked.
    pub fn restore(&mut self, checked: Result<(&Checkpoint, &Matching)>) -> Result<()> {
        let operation = self.operation("filling the tables in a load", Error::Checkpoint);
        let (checkpoint, matching) = self.peers.agree(&operation, checked)?;
        for (step, source) in self.steps.iter_mut().zip(&matching.sources) {
            if let Some(source) = source.as_ref().filter(|source| source.with_state) {
                *step = checkpoint.manifest.tables[source.table].step;
            }
        }
        let read = self.read_tiles(checkpoint, matching, true);
        let outcome = self.peers.agree(&operation, read);
        let partly = |cause| format!("{cause} The model is partly loaded: load it again.");
        outcome.map_err(|error| error.recast(Error::Checkpoint).reworded(partly))
    }

    fn read_tiles(&mut self, from: &Checkpoint, matching: &Matching, keep: bool) -> Result<()> {
        let mut scratch = Vec::new();
        for (table, source) in matching.sources.iter().enumerate() {
            let Some(Source { table: saved, with_state }) = *source else { continue };
            let (spec, old, path) = (&self.tables[table], &from.manifest.tables[saved], self.path);
            if spec.element_type != old.element_type {
                let mut rows = from.whole_rows(saved);
                let read = |rect: &Rect, into: &mut [f32]| rows.decode(path, &rect.rows, into);
                let converted = self.encode_tiles(table, old.rows, keep, read);
                converted.map_err(|error| error.recast(Error::Checkpoint))?;
                continue;
            }
            let optimizer = if with_state { spec.optimizer } else { Optimizer::Sgd };
            for array in 0..(Table { optimizer, ..spec.clone() }).arrays().len() {
                let areas = self.local_areas(table, array);
                let wanted: Vec<_> = areas.iter().map(|(_, area)| area.rect.clone()).collect();
                for block in from.blocks(&from.pieces(saved, array), &wanted)? {
                    if keep {
                        self.read_block(&block, &areas, &mut scratch)?;
                    } else {
                        block.check(&mut scratch)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn read_block(
        &mut self,
        block: &Block<'_>,
        areas: &[(Device, Area)],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let place =
            |target: usize, rect| (areas[target].0, Area { rect, ..areas[target].1.clone() });
        let whole = block.only_part().map(|(target, rect)| place(*target, rect.clone()));
        let in_memory = whole.filter(|(device, _)| *device == Device::Cpu);
        if let Some(span) = in_memory.and_then(|(device, area)| self.view(device, &area)) {
            // SAFETY: the span keeps its bytes alive, and `self` is borrowed exclusively.
            return block
                .read_into(unsafe { std::slice::from_raw_parts_mut(span.start(), span.bytes()) });
        }
        block.read(scratch, |target, rect, values| {
            let (device, area) = place(target, rect);
            self.stores.get_mut(device)?.write_rows(&area, values)
        })
    }
}

/// Pairs tables by their keys in a state dict, or else by their names. A model for inference
/// wants only weights, and converts them to its own element types.
fn match_tables(
    tables: &[Table],
    request: &LoadRequest<'_>,
    for_inference: bool,
) -> Result<Matching> {
    let (saved, path) = (&request.checkpoint.manifest.tables, &request.checkpoint.path);
    let index_by = |label: fn(&SavedTable) -> &String| -> HashMap<_, _> {
        saved.iter().enumerate().map(|(index, table)| (label(table), index)).collect()
    };
    let (by_key, by_name) = (index_by(|table| &table.usage.key), index_by(|table| &table.name));
    let (mut sources, mut notes) = (Vec::new(), Vec::new());
    let mut tolerate = |difference: String, remedy: &str| {
        ensure!(!request.strict, Checkpoint, "{path:?} {difference}. With strict=False, {remedy}.");
        notes.push(format!("{path:?} {difference}: {remedy}."));
        Ok(())
    };
    let mut unused = vec![true; saved.len()];
    for (table, key) in tables.iter().zip(&request.keys) {
        let Table { name, rows, columns, element_type, optimizer, .. } = table;
        let Some(&index) = by_key.get(key).or_else(|| by_name.get(name)) else {
            tolerate(format!("has no table {name:?}"), "that table keeps its values")?;
            sources.push(None);
            continue;
        };
        let old = &saved[index];
        let shapes = format!(
            "has table {name:?} as {} x {}, but the model's is {rows} x {columns}",
            old.rows, old.columns
        );
        ensure!(old.columns == *columns && old.rows <= *rows, Checkpoint, "{path:?} {shapes}.");
        ensure!(
            old.element_type == *element_type || for_inference,
            Checkpoint,
            "{path:?} has table {name:?} in {}, but the model's is in {element_type}.{}",
            old.element_type,
            if old.optimizer.is_none() { " Load it into a model from quantize()." } else { "" }
        );
        if old.rows < *rows {
            tolerate(shapes, "only its leading rows are loaded")?;
        }
        if let Some(other) = old.optimizer.filter(|other| other != optimizer && !for_inference) {
            let uses = format!("but the model updates it with {optimizer}");
            tolerate(
                format!("has {other} state for table {name:?}, {uses}"),
                "only its weights are loaded",
            )?;
        }
        unused[index] = false;
        let with_state = old.optimizer == Some(*optimizer) && !for_inference;
        sources.push(Some(Source { table: index, with_state }));
    }
    for (SavedTable { name, .. }, _) in saved.iter().zip(unused).filter(|(_, unused)| *unused) {
        tolerate(format!("has a table {name:?}, which the model lacks"), "it is skipped")?;
    }
    Ok(Matching { sources, notes })
}
