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

/// The arguments that `reduce` and `update` share.
fn gradient(update: &Update<'_>) -> (Memory, BagsArgument, Memory, String) {
    let Update { gradient, rule, .. } = update;
    let (count, sums) = (gradient.terms().len(), gradient.sums());
    let terms = gradient.terms().flat_map(|(row, _)| row.iter().copied());
    let scales: Vec<_> = gradient.terms().map(|(_, scale)| scale).collect();
    let weights: Vec<_> = sums.ids.iter().map(|&term| scales[term as usize]).collect();
    (
        copy(gradient.ids()),
        bags(Bags { weights: Some(&weights), ..sums }),
        Buffer::collect(count * gradient.columns(), terms).into(),
        serde_json::json!(rule).to_string(),
    )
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

impl Store for PythonStore {
    fn hold(&mut self, table: usize, holdings: &[Holding]) -> Result<()> {
        let holdings: Vec<(_, Vec<_>)> = (holdings.iter())
            .map(|holding| {
                (interval(&holding.columns), holding.rows.iter().map(interval).collect())
            })
            .collect();
        let spec = &self.tables[table];
        let arrays = serde_json::json!(spec.arrays()).to_string();
        self.call("hold", (table, spec.rows, arrays, holdings)).map(drop)
    }

    fn lookup(&self, lookups: &mut [Lookup<'_>]) -> Result<()> {
        for lookup in lookups {
            let sums =
                self.call("lookup", (strip(&lookup.strip), lookup.base, bags(lookup.bags)))?;
            let sums = Matrix::new(values(&sums), lookup.bags.count(), lookup.strip.columns.len());
            for bag in 0..sums.rows() {
                let row = lookup.targets.map_or(bag, |targets| targets[bag] as usize);
                lookup.output.row_mut(row).copy_from_slice(sums.row(bag));
            }
        }
        Ok(())
    }

    fn reduce(&self, updates: &mut [Update<'_>]) -> Result<()> {
        for update in updates.iter_mut().filter(|update| update.norms.is_some()) {
            let norms =
                self.call("reduce", (strip(&update.strip), update.base, gradient(update)))?;
            update.norms.as_deref_mut().unwrap_or_default().copy_from_slice(values(&norms));
        }
        Ok(())
    }

    fn update(&mut self, updates: &[Update<'_>]) -> Result<()> {
        updates.iter().try_for_each(|update| {
            let rounds = self.tables[update.strip.table].element_type == ElementType::Float16;
            let count = update.gradient.ids().len() * update.gradient.columns();
            let bits = rounds.then(|| Memory::from(Buffer::collect(count, update.rounding_bits())));
            let norms = update.norms.as_deref().map(copy);
            let arguments = (strip(&update.strip), update.base, gradient(update), norms, bits);
            self.call("update", arguments).map(drop)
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
