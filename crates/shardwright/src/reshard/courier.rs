//! Carries out transfers, in rounds of one parcel to and from each peer.
//!
//! Two rounds are in flight at once, so packing, unpacking and page faults overlap the wire. A
//! parcel that is one run of a tile's memory is not packed at all.

use std::collections::BTreeMap;

use super::ends::Ends;
use super::transfer::Transfer;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Matrix, MatrixMut, Span};
use crate::peers::{Peers, Ticket};

/// About the most that a rank's packing buffers take, unless a budget asks for less.
pub const STAGING_BYTES: usize = 32 << 20;
/// Large enough to hide a message's latency, and small enough to stay in the cache once packed.
const MAX_PARCEL_BYTES: usize = 4 << 20;

/// Pieces of transfers that travel as one message, end to end.
#[derive(Default)]
struct Parcel {
    pieces: Vec<Transfer>,
    bytes: usize,
    /// The tile's own memory, if the parcel needs no packing on this rank.
    direct: Option<Span>,
}

/// The parcels in one direction between this rank and one other.
struct Lane {
    peer: usize,
    parcels: Vec<Parcel>,
    /// One for each round in flight.
    staging: [Buffer<u8>; 2],
}

pub struct Courier {
    outgoing: Vec<Lane>,
    incoming: Vec<Lane>,
    local: Vec<Transfer>,
    scratch: Buffer<u8>,
}

impl Courier {
    /// Does all that can fail beforehand. Every rank must give the same transfers and budget.
    pub fn new(
        transfers: &[Transfer],
        peers: &Peers,
        ends: &Ends<'_, '_>,
        staging_bytes: usize,
    ) -> Result<Self> {
        // Two buffers each way for each peer, and one for local copies. They come in powers of two.
        let share = (staging_bytes / (4 * (peers.size - 1) + 1)).clamp(1, MAX_PARCEL_BYTES);
        let parcel_bytes = 1 << share.ilog2();

        let mut by_ranks: BTreeMap<_, Vec<Parcel>> = BTreeMap::new();
        for transfer in transfers {
            let ranks = (transfer.from.rank, transfer.to.rank);
            if ranks.0 == peers.rank || ranks.1 == peers.rank {
                append(by_ranks.entry(ranks).or_default(), transfer, parcel_bytes);
            }
        }
        let local = by_ranks.remove(&(peers.rank, peers.rank)).into_iter().flatten();
        let local: Vec<_> = local.flat_map(|parcel| parcel.pieces).collect();
        let scratch = allocate(local.iter().map(Transfer::bytes).max())?;

        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        for ((from, to), parcels) in by_ranks {
            if from == peers.rank {
                outgoing.push(Lane::new(to, parcels, |piece| ends.source_span(piece))?);
            } else {
                incoming.push(Lane::new(from, parcels, |piece| ends.target_span(piece))?);
            }
        }
        Ok(Self { outgoing, incoming, local, scratch })
    }

    /// A rank whose store fails still completes its sends and receives, and only then says so.
    /// `show` is told the fraction done.
    pub fn run(
        mut self,
        peers: &mut Peers,
        ends: &mut Ends<'_, '_>,
        show: &dyn Fn(f64),
    ) -> Result<()> {
        let lanes = self.outgoing.iter().chain(&self.incoming);
        let rounds = lanes.map(|lane| lane.parcels.len()).max().unwrap_or(self.local.len()).max(1);
        let mut outcome = Ok(());
        let mut ticket = self.post(0, peers, ends, &mut outcome)?;
        for round in 0..rounds {
            let next = self.post(round + 1, peers, ends, &mut outcome)?;
            let share = |round| self.local.len() * round / rounds;
            for piece in &self.local[share(round)..share(round + 1)] {
                outcome = outcome.and_then(|()| {
                    ends.read(piece, rows_mut(piece, &mut self.scratch))?;
                    ends.write(piece, rows(piece, &self.scratch))
                });
            }
            peers.wait_for(std::mem::replace(&mut ticket, next))?;
            for lane in &self.incoming {
                outcome = outcome.and_then(|()| lane.unpack(round, ends));
            }
            show((round + 1) as f64 / rounds as f64);
        }
        outcome
    }

    fn post(
        &mut self,
        round: usize,
        peers: &mut Peers,
        ends: &Ends<'_, '_>,
        outcome: &mut Result<()>,
    ) -> Result<Option<Ticket>> {
        for lane in &mut self.outgoing {
            if outcome.is_ok() {
                *outcome = lane.pack(round, ends);
            }
        }
        // Here, beside the last round's transfer, rather than on the transport's thread in this one.
        for parcel in self.incoming.iter().filter_map(|lane| lane.parcels.get(round)) {
            if parcel.direct.is_some() {
                ends.prepare_target(&parcel.pieces[0]);
            }
        }
        let spans = |lanes: &mut [Lane]| lanes.iter_mut().filter_map(|l| l.span(round)).collect();
        peers.post_spans(spans(&mut self.outgoing), spans(&mut self.incoming))
    }
}

impl Lane {
    fn new(
        peer: usize,
        mut parcels: Vec<Parcel>,
        span_of: impl Fn(&Transfer) -> Option<Span>,
    ) -> Result<Self> {
        for parcel in &mut parcels {
            if let [only] = &parcel.pieces[..] {
                parcel.direct = span_of(only);
            }
        }
        let staging = |first| {
            let packed = parcels.iter().skip(first).step_by(2).filter(|p| p.direct.is_none());
            allocate(packed.map(|parcel| parcel.bytes).max())
        };
        Ok(Self { peer, staging: [staging(0)?, staging(1)?], parcels })
    }

    fn span(&mut self, round: usize) -> Option<(usize, Span)> {
        let Parcel { direct, bytes, .. } = self.parcels.get(round)?;
        Some((self.peer, direct.clone().unwrap_or_else(|| self.staging[round % 2].lend(*bytes))))
    }

    fn pack(&mut self, round: usize, ends: &Ends<'_, '_>) -> Result<()> {
        if let Some(Parcel { direct: Some(_), pieces, .. }) = self.parcels.get(round) {
            ends.prepare_source(&pieces[0]);
        }
        let staging = &mut self.staging[round % 2];
        packed_pieces(self.parcels.get(round))
            .try_for_each(|(start, piece)| ends.read(piece, rows_mut(piece, &mut staging[start..])))
    }

    fn unpack(&self, round: usize, ends: &mut Ends<'_, '_>) -> Result<()> {
        let staging = &self.staging[round % 2];
        packed_pieces(self.parcels.get(round))
            .try_for_each(|(start, piece)| ends.write(piece, rows(piece, &staging[start..])))
    }
}

/// The pieces that go through a staging buffer, each with its first byte there.
fn packed_pieces(parcel: Option<&Parcel>) -> impl Iterator<Item = (usize, &Transfer)> {
    let pieces =
        parcel.filter(|parcel| parcel.direct.is_none()).into_iter().flat_map(|p| &p.pieces);
    pieces.scan(0, |end, piece| Some((std::mem::replace(end, *end + piece.bytes()), piece)))
}

/// Cuts a transfer by rows to fit parcels. Small pieces share one.
fn append(parcels: &mut Vec<Parcel>, transfer: &Transfer, parcel_bytes: usize) {
    for rect in transfer.rect.split((parcel_bytes / transfer.row_bytes()).max(1)) {
        let piece = Transfer { rect, ..transfer.clone() };
        if parcels.last().is_none_or(|last| last.bytes + piece.bytes() > parcel_bytes) {
            parcels.push(Parcel::default());
        }
        let parcel = parcels.last_mut().expect("one was just pushed");
        parcel.bytes += piece.bytes();
        parcel.pieces.push(piece);
    }
}

fn allocate(bytes: Option<usize>) -> Result<Buffer<u8>> {
    Buffer::single_use(bytes.unwrap_or(0))
        .map_err(|error| Error::Call(format!("no memory for packing rows: {error}.")))
}

fn rows<'a>(piece: &Transfer, bytes: &'a [u8]) -> Matrix<'a, u8> {
    Matrix::new(bytes, piece.rect.rows.len(), piece.row_bytes())
}

fn rows_mut<'a>(piece: &Transfer, bytes: &'a mut [u8]) -> MatrixMut<'a, u8> {
    MatrixMut::new(bytes, piece.rect.rows.len(), piece.row_bytes())
}
