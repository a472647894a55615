//! Builds an engine: the ranks agree on the tables and a plan, and each fills its own tiles.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::headroom::{CHECKED_DEVICES, Headroom, bytes_by_rank};
use super::planning::first_plan;
use super::stats::Meter;
use super::traffic::Traffic;
use super::{Engine, Plan};
use crate::digest::digest;
use crate::error::{Error, Result, ensure};
use crate::kernel::VectorPath;
use crate::layout::{Device, Layout, World};
use crate::memory::Folder;
use crate::peers::{Operation, Peers, Wire};
use crate::route::{Collection, OnBadId};
use crate::store::{MappedStore, SsdStore, Store, Stores};
use crate::table::Table;

const CONSTRUCTION: &str = "the construction of a sharded model";

#[derive(Clone, Debug, Deserialize)]
pub struct Setup {
    pub tables: Vec<Table>,
    pub collections: Vec<Collection>,
    /// For each table, a recipe as JSON, or none to have one planned.
    pub recipes: Vec<Option<Value>>,
    /// For tiles that name none.
    pub device: Device,
    /// Where this rank keeps `ssd` tiles.
    pub ssd_dir: Option<PathBuf>,
    pub on_bad_id: OnBadId,
    /// Whether pooled rows and their gradients cross the wire as bfloat16.
    pub bfloat16_wire: bool,
    /// Such a model never trains. Only it may have quantized tables.
    pub for_inference: bool,
    /// The rest are taken from rank 0.
    pub seed: u64,
    pub ranks_per_host: usize,
    /// For each table, whether the caller will [`scatter`](Engine::scatter) its weights.
    pub given_weights: Vec<bool>,
}

/// Makes the `cuda` store, or one in place of another.
pub type ExtraStores<'a> = &'a dyn Fn(&Arc<[Table]>) -> Vec<(Device, Box<dyn Store>)>;

/// What each rank tells the others once.
#[derive(Serialize, Deserialize)]
struct Introduction {
    seed: u64,
    ranks_per_host: usize,
    given_weights: Vec<bool>,
    allowances: Vec<u64>,
}

impl Engine {
    /// Collective.
    pub fn new(
        (rank, size): (usize, usize),
        wire: Box<dyn Wire>,
        setup: Result<Setup>,
        extra_stores: ExtraStores<'_>,
    ) -> Result<Self> {
        let mut peers = Peers::new(rank, size, wire);
        let checked = setup.and_then(|setup| {
            setup.tables.iter().try_for_each(Table::check)?;
            let has_codes = setup.tables.iter().any(|table| table.element_type.is_quantized());
            ensure!(setup.for_inference || !has_codes, Plan, "quantized tables cannot train.");
            let folder = setup.ssd_dir.as_deref().map(open_folder).transpose()?;
            Ok((setup, VectorPath::from_environment()?, folder))
        });
        let (setup, path, ssd_folder) =
            peers.agree(&Operation::new(CONSTRUCTION, Error::Plan), checked)?;
        let model = agree_on_model(&mut peers, &setup)?;

        let mut headroom = Headroom { ssd_folder, allowances_by_rank: Vec::new() };
        let mut introductions = peers.share(&Introduction {
            seed: setup.seed,
            ranks_per_host: setup.ranks_per_host,
            given_weights: setup.given_weights.clone(),
            allowances: headroom.ids(),
        })?;
        headroom.allowances_by_rank = introductions.iter().map(|i| i.allowances.clone()).collect();
        let Introduction { seed, ranks_per_host, given_weights, .. } = introductions.swap_remove(0);
        let world = World { size, ranks_per_host: ranks_per_host.clamp(1, size) };

        let tables: Arc<[Table]> = setup.tables.as_slice().into();
        let mut stores = Stores::default();
        stores.insert(Device::Cpu, Box::new(MappedStore::new(tables.clone(), path)));
        if let Some(folder) = headroom.ssd_folder.clone() {
            stores.insert(Device::Ssd, Box::new(SsdStore::new(tables.clone(), path, folder)));
        }
        extra_stores(&tables).into_iter().for_each(|(device, store)| stores.insert(device, store));
        let traffic = Traffic::new(&tables, &setup.collections);
        let layouts = first_plan(&mut peers, &setup, world, &traffic)?.and_then(|layouts| {
            tables
                .iter()
                .zip(&layouts)
                .try_for_each(|(t, layout)| stores.check(&t.name, layout, rank))?;
            for device in CHECKED_DEVICES {
                let bytes = bytes_by_rank(&tables, &layouts, size, device);
                let need = |ranks: &[usize]| ranks.iter().map(|&rank| bytes[rank]).sum();
                headroom.check(device, "the tables", need)?;
            }
            Ok(layouts)
        });
        let operation = Operation::new(CONSTRUCTION, Error::Plan);
        let layouts = agree_on_layouts(&mut peers, operation, &tables, layouts)?;

        peers.rounds_rows = setup.bfloat16_wire;
        let mut engine = Self {
            steps: vec![0; tables.len()],
            held: Default::default(),
            plan: Plan::new(layouts, size),
            meter: Meter::new(tables.len(), size),
            collections: setup.collections,
            on_bad_id: setup.on_bad_id,
            for_inference: setup.for_inference,
            identity: digest(&(model, seed)),
            moving: None,
            prefetches: 0,
            device: setup.device,
            drained: Vec::new(),
            traffic,
            tables,
            stores,
            peers,
            world,
            path,
            given_weights,
            headroom,
        };
        let filled = (0..engine.tables.len()).try_for_each(|table| engine.fill(table, seed));
        engine.peers.agree(&Operation::new(CONSTRUCTION, Error::Plan), filled)?;
        Ok(engine)
    }

    /// For each table, whether rank 0 has weights that it must now [`scatter`](Self::scatter).
    pub fn given_weights(&self) -> &[bool] {
        &self.given_weights
    }
}

fn open_folder(path: &Path) -> Result<Arc<Folder>> {
    Folder::open(path).map(Arc::new).map_err(|error| {
        Error::Plan(format!("ssd_dir {path:?} must be a folder that can be written to: {error}."))
    })
}

/// Returns a digest of all that the ranks agreed on.
fn agree_on_model(peers: &mut Peers, setup: &Setup) -> Result<u64> {
    let Setup { tables, collections, on_bad_id, bfloat16_wire, for_inference, .. } = setup;
    let of = |value: &dyn std::fmt::Debug| digest(&format!("{value:?}"));
    let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
    let general = [of(&names), of(collections), of(&(on_bad_id, bfloat16_wire, for_inference))];
    let describe = &|fact| match fact {
        0 => "which tables its model has".to_owned(),
        1 => "its collections, their features or their pooling".to_owned(),
        2 => "on_bad_id, wire_dtype or whether it is quantized".to_owned(),
        _ => format!("the shape, type, initial range or optimizer of table {:?}", names[fact - 3]),
    };
    let facts: Vec<_> = general.into_iter().chain(tables.iter().map(|table| of(table))).collect();
    let model = digest(&facts);
    peers.agree(
        &Operation { facts, describe, ..Operation::new(CONSTRUCTION, Error::Plan) },
        Ok(model),
    )
}

/// Like [`Peers::agree`], with each table's layout among the operation's facts.
pub(super) fn agree_on_layouts(
    peers: &mut Peers,
    operation: Operation<'_>,
    tables: &[Table],
    layouts: Result<Vec<Layout>>,
) -> Result<Vec<Layout>> {
    let Operation { name, error, mut facts, describe } = operation;
    let general = facts.len();
    facts.extend(layouts.iter().flatten().map(digest));
    let describe = &|fact: usize| match fact.checked_sub(general) {
        Some(table) => format!("its plan: the layout of table {:?}", tables[table].name),
        None => describe(fact),
    };
    peers.agree(&Operation { name, error, facts, describe }, layouts)
}
