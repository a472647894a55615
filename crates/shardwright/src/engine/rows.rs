//! Reads and writes chosen rows by id, from any rank. The ids take a sequence look-up's path.

use half::f16;

use super::Engine;
use super::outgoing::Outgoing;
use super::shares::{Target, list_shares, pack, unpack};
use super::stats::Phase;
use crate::error::{Error, Result, ensure};
use crate::kernel::Part;
use crate::layout::Rect;
use crate::memory::{Buffer, Matrix};
use crate::peers::{Announcement, Message, Size};
use crate::route::{Batch, Call, Collection, Feature, Integers, OnBadId, Pooling, RawBatch};
use crate::store::{Area, Strip};
use crate::table::{ElementType, Hyperparameters};

impl Engine {
    /// Collective. A row of `f32` for each of this rank's ids, and the table's width.
    pub fn read_rows(&mut self, wanted: Result<(usize, &[i64])>) -> Result<(Buffer<f32>, usize)> {
        self.metered(Phase::Route, |engine| {
            let (rank, size) = (engine.peers.rank, engine.world.size);
            let prepared = wanted.and_then(|(table, ids)| {
                let outgoing =
                    Outgoing::new(engine.call_for(table, ids)?, &engine.plan, rank, size);
                let outbox: Vec<_> = (0..size).map(|peer| outgoing.message(peer)).collect();
                Ok((outgoing, outbox))
            });
            let (outgoing, outbox, sizes) = engine.announce_sizes("read_rows", prepared)?;
            let flight = engine.peers.post(outbox, &sizes)?;
            let (call, mut outputs) = engine.fetch(outgoing, flight)?;
            Ok((outputs.swap_remove(0), call.shape(0).1))
        })
    }

    /// Collective. Sets a row for each of this rank's ids, and leaves the optimizer's state alone.
    /// Of several rows for one id, the last of the highest rank is kept.
    pub fn write_rows(&mut self, given: Result<(usize, &[i64], &[f32])>) -> Result<()> {
        let (rank, size) = (self.peers.rank, self.world.size);
        let call = given.and_then(|(table, ids, values)| {
            let (name, columns) = (&self.tables[table].name, self.tables[table].columns);
            let writable = [ElementType::Float32, ElementType::Float16];
            ensure!(
                writable.contains(&self.tables[table].element_type),
                Call,
                "table {name:?} is quantized, and only fp32 and fp16 rows can be written."
            );
            let (count, needed) = (values.len(), ids.len() * columns);
            ensure!(count == needed, Call, "{count} values were given where {needed} are needed.");
            Ok((self.call_for(table, ids)?, values))
        });
        // The rows travel as the gradients of a sequence would, unsummed.
        let mut shares = Vec::new();
        let prepared = call.as_ref().map_err(Clone::clone).map(|(call, values)| {
            let settings = vec![Hyperparameters::default(); self.tables.len()];
            list_shares(
                call,
                &[Some(values)],
                &settings,
                &mut shares,
                &mut vec![0; settings.len()],
            );
            ((), pack(self.path, &self.plan, (rank, size), &shares, &[]))
        });
        let ((), outbox, sizes) = self.announce_sizes("write_rows", prepared)?;
        let inbox = self.peers.exchange(outbox, &sizes)?;

        let mut parts = unpack(&self.plan, rank, &shares, &inbox, 0);
        parts.sort_by_key(|(target, _)| target.key());
        let written = parts.chunk_by(|a, b| a.0.key() == b.0.key()).try_for_each(|group| {
            let Target { table, route, tile } = group[0].0;
            let (store, base) =
                (self.stores.get_mut(tile.device)?, self.plan.route(table, route).base);
            let rows = last_rows(group.iter().map(|(_, part)| part));
            rows.chunk_by(|a, b| a.0 + 1 == b.0).try_for_each(|run| {
                let bytes =
                    encode(run.iter().map(|(_, row)| *row), self.tables[table].element_type);
                let (first, columns) = (base + run[0].0 as usize, tile.columns.clone());
                let rect = Rect { rows: first..first + run.len(), columns: columns.clone() };
                let area = Area { strip: Strip { table, columns }, array: 0, rect };
                store.write_rows(&area, Matrix::new(&bytes, run.len(), bytes.len() / run.len()))
            })
        });
        self.plan.confirm(&mut self.peers, "write_rows", written)
    }

    /// A sequence look-up of the ids, routed. A bad id is an error, whatever `on_bad_id` says.
    fn call_for(&self, table: usize, ids: &[i64]) -> Result<Call> {
        let (rank, name, rows) =
            (self.peers.rank, &self.tables[table].name, self.tables[table].rows);
        if let Some(id) = ids.iter().find(|id| !(0..rows as i64).contains(id)) {
            let last = rows - 1;
            let cause = format!("rank {rank} gave id {id}, but table {name:?} has rows 0..{last}.");
            return Err(Error::Batch(cause));
        }
        let features = vec![Feature { name: name.clone(), table, pooling: Pooling::Sequence }];
        let collection = Collection { name: name.clone(), features, weighted: false };
        let raw = RawBatch {
            keys: std::slice::from_ref(name),
            values: Integers::I64(ids),
            lengths: Some(Integers::I64(&[ids.len() as i64])),
            offsets: None,
            weights: None,
            stride: None,
        };
        let batch = Batch::new(&raw, &collection, &self.tables, OnBadId::Raise, rank)?;
        let call = Call::new(batch, &collection, &self.tables, false);
        Ok(call.routed(&self.plan.routes, self.plan.epoch, rank))
    }

    /// Also returns the size of each rank's message to this one.
    fn announce_sizes<T>(
        &mut self,
        name: &str,
        prepared: Result<(T, Vec<Message>)>,
    ) -> Result<(T, Vec<Message>, Vec<Size>)> {
        let tell = |(_, outbox): &(T, Vec<Message>), peer: usize| Announcement {
            size: outbox[peer].size(),
            token: 0,
        };
        let operation = self.operation(name, Error::Call);
        let ((value, outbox), told) = self.peers.announce(&operation, prepared, tell)?;
        Ok((value, outbox, told.iter().map(|announcement| announcement.size).collect()))
    }
}

/// Each distinct id, ascending, with the last row that the parts give it.
fn last_rows<'a>(parts: impl Iterator<Item = &'a Part<'a>>) -> Vec<(u32, &'a [f32])> {
    let mut rows = Vec::new();
    for part in parts {
        let row = |bag: usize| part.gradients.row(part.rows.map_or(bag, |rows| rows[bag] as usize));
        rows.extend(part.bags.ids.iter().enumerate().map(|(bag, &id)| (id, row(bag))));
    }
    rows.reverse();
    rows.sort_by_key(|(id, _)| *id);
    rows.dedup_by_key(|(id, _)| *id);
    rows
}

fn encode<'a>(rows: impl Iterator<Item = &'a [f32]>, element_type: ElementType) -> Vec<u8> {
    if element_type == ElementType::Float16 {
        rows.flatten().flat_map(|&value| f16::from_f32(value).to_ne_bytes()).collect()
    } else {
        rows.map(bytemuck::cast_slice::<_, u8>).collect::<Vec<_>>().concat()
    }
}
