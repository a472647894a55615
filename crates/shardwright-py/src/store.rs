//! The core's store, on a Python object that keeps rows in PyTorch tensors.
//!
//! Arrays are copied in both directions, so Python never holds memory that Rust has only borrowed.

use std::sync::Arc;

use bytemuck::Pod;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use shardwright::internal::{
    Area, Bags, Buffer, ElementType, Error, Holding, Lookup, Matrix, MatrixMut, Result, Store,
    Strip, Table, Update,
};

use crate::arguments::{Interval, interval};
use crate::memory::{Array, Memory};
use crate::wire::Interruption;

pub struct PythonStore {
    pub object: Py<PyAny>,
    pub tables: Arc<[Table]>,
    pub interruption: Interruption,
}

type StripArgument = (usize, Interval);
type BagsArgument = (Memory, Option<Memory>, Option<Memory>);

fn strip(strip: &Strip) -> StripArgument {
    (strip.table, interval(&strip.columns))
}

fn copy<T: Pod + Send + Sync>(values: &[T]) -> Memory {
    Buffer::collect(values.len(), values.iter().copied()).into()
}

fn bags(bags: Bags<'_>) -> BagsArgument {
    (copy(bags.ids), bags.ends.map(copy), bags.weights.map(copy))
}

/// What `reduce` and `update` share.
fn gradient(update: &Update<'_>) -> (StripArgument, usize, Memory, BagsArgument, Memory, String) {
    let Update { gradient, rule, .. } = update;
    let (sums, columns) = (gradient.sums(), gradient.columns());
    let mut terms = Buffer::new(gradient.terms().len() * columns);
    for (into, (row, _)) in terms.chunks_exact_mut(columns).zip(gradient.terms()) {
        into.copy_from_slice(row);
    }
    let scales: Vec<_> = gradient.terms().map(|(_, scale)| scale).collect();
    let weights: Option<Vec<_>> = (scales.iter().any(|&scale| scale != 1.0))
        .then(|| sums.ids.iter().map(|&term| scales[term as usize]).collect());
    (
        strip(&update.strip),
        update.base,
        copy(gradient.ids()),
        bags(Bags { weights: weights.as_deref(), ..sums }),
        terms.into(),
        serde_json::json!(rule).to_string(),
    )
}

fn has_rows(update: &Update<'_>) -> bool {
    !update.gradient.ids().is_empty()
}

impl PythonStore {
    /// The array that the method returned, if any.
    fn call(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<Option<Array>> {
        let outcome = self
            .interruption
            .guard(|py| self.object.call_method1(py, method, arguments)?.extract(py));
        outcome.map_err(|cause| Error::Call(format!("the cuda store failed in {method}: {cause}.")))
    }
}

fn values<T: Pod>(array: &Option<Array>) -> &[T] {
    array.as_ref().map_or(&[], Array::values)
}

/// Returns the rest of `values`.
fn fill_from<'a>(into: &mut [f32], values: &'a [f32]) -> &'a [f32] {
    let (taken, rest) = values.split_at(into.len());
    into.copy_from_slice(taken);
    rest
}

impl Store for PythonStore {
    fn hold(&mut self, table: usize, holdings: &[Holding]) -> Result<()> {
        let holdings: Vec<(_, Vec<_>)> = (holdings.iter())
            .map(|holding| {
                (interval(&holding.columns), holding.rows.iter().map(interval).collect())
            })
            .collect();
        let arrays = serde_json::json!(self.tables[table].arrays()).to_string();
        self.call("hold", (table, arrays, holdings)).map(drop).map_err(|error| {
            Error::Call(format!("for table {:?}, {error}", self.tables[table].name))
        })
    }

    fn lookup(&self, lookups: &mut [Lookup<'_>]) -> Result<()> {
        let busy = lookups.iter().filter(|lookup| !lookup.bags.ids.is_empty());
        let asks: Vec<_> = busy.map(|l| (strip(&l.strip), l.base, bags(l.bags))).collect();
        let answer = if asks.is_empty() { None } else { self.call("lookup", (asks,))? };
        let mut sums = values::<f32>(&answer);
        for lookup in lookups {
            for bag in 0..lookup.bags.count() {
                let row = lookup.targets.map_or(bag, |targets| targets[bag] as usize);
                match lookup.output.row_mut(row) {
                    row if lookup.bags.ids.is_empty() => row.fill(0.0),
                    row => sums = fill_from(row, sums),
                }
            }
        }
        Ok(())
    }

    fn reduce(&self, updates: &mut [Update<'_>]) -> Result<()> {
        let busy = updates.iter().filter(|update| update.norms.is_some() && has_rows(update));
        let asks: Vec<_> = busy.map(gradient).collect();
        let answer = if asks.is_empty() { None } else { self.call("reduce", (asks,))? };
        let mut norms = values::<f32>(&answer);
        for into in updates.iter_mut().filter_map(|update| update.norms.as_deref_mut()) {
            norms = fill_from(into, norms);
        }
        Ok(())
    }

    fn update(&mut self, updates: &[Update<'_>]) -> Result<()> {
        updates.iter().filter(|update| has_rows(update)).try_for_each(|update| {
            let rounds = self.tables[update.strip.table].element_type == ElementType::Float16;
            let count = update.gradient.ids().len() * update.gradient.columns();
            let bits = rounds.then(|| Memory::from(Buffer::collect(count, update.rounding_bits())));
            let norms = update.norms.as_deref().map(copy);
            self.call("update", (gradient(update), norms, bits)).map(drop)
        })
    }

    fn read_rows(&self, area: &Area, mut into: MatrixMut<'_, u8>) -> Result<()> {
        let (rows, columns) = (interval(&area.rect.rows), interval(&area.rect.columns));
        let bytes = self.call("read_rows", (strip(&area.strip), area.array, rows, columns))?;
        into.copy_from(Matrix::new(
            values(&bytes),
            area.rect.rows.len(),
            into.as_matrix().columns(),
        ));
        Ok(())
    }

    fn write_rows(&mut self, area: &Area, from: Matrix<'_, u8>) -> Result<()> {
        let (rows, columns) = (interval(&area.rect.rows), interval(&area.rect.columns));
        let mut bytes = Buffer::new(from.rows() * from.columns());
        MatrixMut::new(&mut bytes, from.rows(), from.columns()).copy_from(from);
        let arguments = (strip(&area.strip), area.array, rows, columns, Memory::from(bytes));
        self.call("write_rows", arguments).map(drop)
    }
}
