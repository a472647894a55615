//! A simulated job: a wire of channels, and stores that fail on demand.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::engine::{Engine, Setup};
use crate::error::{Error, Result};
use crate::kernel::VectorPath;
use crate::layout::{Device, Layout};
use crate::memory::{Matrix, MatrixMut, Span};
use crate::peers::{Ticket, Wire};
use crate::route::{Collection, OnBadId};
use crate::store::{Area, Holding, Lookup, MappedStore, Store, Update};
use crate::table::Table;
use crate::testing::recipe_json;

pub struct ChannelWire {
    senders: Vec<Sender<Vec<u8>>>,
    receivers: Vec<Receiver<Vec<u8>>>,
    /// Each with the number of its post.
    expected: VecDeque<(u64, usize, Span)>,
    posts: u64,
}

impl Wire for ChannelWire {
    fn post(
        &mut self,
        sends: Vec<(usize, Span)>,
        receives: Vec<(usize, Span)>,
    ) -> Result<Ticket, String> {
        self.posts += 1;
        for (peer, span) in sends {
            // SAFETY: a span's memory is valid while it lives.
            let bytes = unsafe { std::slice::from_raw_parts(span.start(), span.bytes()) };
            self.senders[peer].send(bytes.to_vec()).map_err(|error| error.to_string())?;
        }
        self.expected.extend(receives.into_iter().map(|(peer, span)| (self.posts, peer, span)));
        Ok(Ticket(self.posts))
    }

    fn wait(&mut self, Ticket(number): Ticket) -> Result<(), String> {
        while self.expected.front().is_some_and(|(post, ..)| *post <= number) {
            let (_, peer, span) = self.expected.pop_front().unwrap();
            let arrival = self.receivers[peer].recv_timeout(Duration::from_secs(60));
            let bytes = arrival.map_err(|error| error.to_string())?;
            assert_eq!(bytes.len(), span.bytes(), "the two sides disagree on a size");
            // SAFETY: a span's memory is valid while it lives, and is ours until this returns.
            unsafe { span.start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        Ok(())
    }
}

/// Runs `rank_main` on every rank, and returns the results by rank.
pub fn run<T: Send>(size: usize, rank_main: impl Fn(usize, ChannelWire) -> T + Sync) -> Vec<T> {
    let empty =
        |_| ChannelWire { senders: vec![], receivers: vec![], expected: [].into(), posts: 0 };
    let mut wires: Vec<_> = (0..size).map(empty).collect();
    for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
        let (sender, receiver) = channel();
        wires[from].senders.push(sender);
        wires[to].receivers.push(receiver);
    }
    std::thread::scope(|scope| {
        let rank_main = &rank_main;
        let spawn = |(rank, wire)| scope.spawn(move || rank_main(rank, wire));
        let threads: Vec<_> = wires.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Counts a rank's store calls down, and fails the one that reaches zero.
#[derive(Clone)]
pub struct Fuse(Arc<AtomicIsize>);

impl Fuse {
    pub fn unlit() -> Self {
        Self(Arc::new(AtomicIsize::new(-1)))
    }

    /// `None` puts it out. Returns whether it was still burning.
    pub fn light(&self, calls: Option<usize>) -> bool {
        self.0.swap(calls.map_or(-1, |calls| calls as isize), Ordering::Relaxed) >= 0
    }

    fn burn(&self) -> Result<()> {
        match self.0.fetch_sub(1, Ordering::Relaxed) {
            0 => Err(Error::Call("the fuse blew.".into())),
            _ => Ok(()),
        }
    }
}

/// What a rank's stores hold, by device and table.
pub type Ledger = Arc<Mutex<std::collections::BTreeMap<(Device, usize), Vec<Holding>>>>;

struct TestStore {
    inner: MappedStore,
    device: Device,
    fuse: Fuse,
    ledger: Ledger,
}

impl Store for TestStore {
    fn hold(&mut self, table: usize, holdings: &[Holding]) -> Result<()> {
        let before = self.ledger.lock().unwrap().insert((self.device, table), holdings.to_vec());
        self.inner.hold(table, holdings)?;
        let rows =
            |list: &[Holding]| list.iter().flat_map(|h| &h.rows).map(|r| r.len()).sum::<usize>();
        let grows = rows(holdings) > rows(&before.unwrap_or_default());
        if grows { self.fuse.burn() } else { Ok(()) }
    }

    fn lookup(&self, lookups: &mut [Lookup<'_>]) -> Result<()> {
        self.fuse.burn().and_then(|()| self.inner.lookup(lookups))
    }

    fn reduce(&self, updates: &mut [Update<'_>]) -> Result<()> {
        self.inner.reduce(updates)
    }

    fn update(&mut self, updates: &[Update<'_>]) -> Result<()> {
        self.inner.update(updates)
    }

    fn read_rows(&self, area: &Area, into: MatrixMut<'_, u8>) -> Result<()> {
        self.fuse.burn().and_then(|()| self.inner.read_rows(area, into))
    }

    fn write_rows(&mut self, area: &Area, from: Matrix<'_, u8>) -> Result<()> {
        self.inner.write_rows(area, from).and_then(|()| self.fuse.burn())
    }

    /// The stand-in for `cuda` hides its memory, as the real one does.
    fn span(&self, area: &Area) -> Option<Span> {
        self.inner.span(area).filter(|_| self.device == Device::Cpu)
    }
}

pub struct Rank {
    pub engine: Engine,
    pub fuse: Fuse,
    pub ledger: Ledger,
}

pub fn setup(tables: &[Table], collections: &[Collection], plan: &[Layout]) -> Setup {
    Setup {
        tables: tables.to_vec(),
        collections: collections.to_vec(),
        recipes: plan.iter().map(|layout| Some(recipe_json(layout))).collect(),
        device: Device::Cpu,
        ssd_dir: Some(std::env::temp_dir()),
        on_bad_id: OnBadId::Raise,
        bfloat16_wire: false,
        for_inference: false,
        seed: 1,
        ranks_per_host: 1,
        given_weights: vec![false; tables.len()],
    }
}

impl Rank {
    pub fn new(rank: usize, wire: ChannelWire, setup: Setup) -> Self {
        let (fuse, ledger, size) = (Fuse::unlit(), Ledger::default(), wire.senders.len());
        let stores = |tables: &Arc<[Table]>| {
            Vec::from([Device::Cpu, Device::Cuda].map(|device| {
                let inner = MappedStore::new(tables.clone(), VectorPath::available()[0]);
                let store = TestStore { inner, device, fuse: fuse.clone(), ledger: ledger.clone() };
                (device, Box::new(store) as Box<dyn Store>)
            }))
        };
        let engine = Engine::new((rank, size), Box::new(wire), Ok(setup), &stores).unwrap();
        Self { engine, fuse, ledger }
    }
}
