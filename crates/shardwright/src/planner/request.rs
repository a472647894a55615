//! What the planner is asked.

use serde::Deserialize;
use serde_json::Value;

use super::kinds::Kind;
use super::{Bytes, Costs, Demand, Report};
use crate::error::{Result, ensure};
use crate::layout::{Device, Layout, Recipe, World};
use crate::limits::{MAX_PLANNED_PAIRS, MAX_PLANNED_RANKS};
use crate::table::Table;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Constraint {
    /// Without any, every layout is allowed.
    pub kinds: Option<Vec<Kind>>,
    /// A [`Recipe`] as JSON.
    pub pinned: Option<Value>,
}

/// What a user may choose, for a model that runs or for one that does not.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct Wishes {
    /// For each table, or none at all.
    pub constraints: Vec<Constraint>,
    /// A rank's bytes on each device, in the order of [`Device::ALL`].
    pub caps: [Option<f64>; Device::ALL.len()],
    /// Of the model's device. By default a tenth of it, and `dense_bytes`.
    pub reserve: Option<f64>,
    pub dense_bytes: f64,
    /// The steps within which a move must win back its pause.
    pub horizon: f64,
    /// The least part of a step that a move must save.
    pub min_gain: f64,
}

impl Default for Wishes {
    fn default() -> Self {
        Self {
            constraints: Vec::new(),
            caps: Default::default(),
            reserve: None,
            dense_bytes: 0.0,
            horizon: 1000.0,
            min_gain: 0.05,
        }
    }
}

impl Wishes {
    /// For each table, a [`Recipe`] as JSON that it must get, or none.
    pub fn pinning(recipes: &[Option<Value>]) -> Self {
        let pin = |recipe: &Option<Value>| Constraint { kinds: None, pinned: recipe.clone() };
        Self { constraints: recipes.iter().map(pin).collect(), ..Self::default() }
    }
}

#[derive(Clone)]
pub struct Request<'a> {
    pub tables: &'a [Table],
    pub demands: &'a [Demand],
    pub world: World,
    /// The model's.
    pub device: Device,
    pub costs: Costs,
    pub wishes: &'a Wishes,
    /// For each table, or none at all.
    pub current: Vec<Option<Layout>>,
    /// What each rank may take beyond its use under `current`, on devices that have no cap.
    pub spare: Option<Vec<Bytes>>,
    /// Ranks that must hold no tile.
    pub drained: &'a [usize],
}

impl<'a> Request<'a> {
    pub fn new(
        (tables, demands): (&'a [Table], &'a [Demand]),
        world: World,
        device: Device,
        costs: Costs,
        wishes: &'a Wishes,
    ) -> Self {
        let (current, spare) = (Vec::new(), None);
        Self { tables, demands, world, device, costs, wishes, current, spare, drained: &[] }
    }

    pub(super) fn resolve(&self, table: &Table, recipe: Option<&Value>) -> Result<Option<Layout>> {
        let resolve =
            |json| Recipe::from_json(json, table)?.resolve(table, self.world, self.device);
        recipe.map(resolve).transpose()
    }
}

/// A request about a model that does not run, as JSON brings it.
#[derive(Deserialize)]
pub struct Question {
    tables: Vec<Table>,
    demands: Vec<Demand>,
    ranks: usize,
    ranks_per_host: usize,
    device: Device,
    #[serde(default)]
    wishes: Wishes,
    /// A [`Recipe`] or none for each table, or none at all.
    #[serde(default)]
    current: Vec<Option<Value>>,
}

impl Question {
    pub fn answer(&self) -> Result<Report> {
        super::explain(&self.request(Costs::load()?)?)
    }

    pub(super) fn request(&self, costs: Costs) -> Result<Request<'_>> {
        let size = self.ranks;
        ensure!(
            (1..=MAX_PLANNED_RANKS).contains(&size),
            Plan,
            "the planner takes 1 to {MAX_PLANNED_RANKS} ranks, not {size}."
        );
        self.tables.iter().try_for_each(Table::check)?;
        ensure!(
            self.tables.len() * size <= MAX_PLANNED_PAIRS,
            Plan,
            "{} tables on {size} ranks are past the planner's limit of {MAX_PLANNED_PAIRS} tables \
             times ranks. Give the layouts yourself.",
            self.tables.len()
        );
        let world = World { size, ranks_per_host: self.ranks_per_host.clamp(1, size) };
        let model = (&self.tables[..], &self.demands[..]);
        let mut request = Request::new(model, world, self.device, costs, &self.wishes);
        request.current = (self.tables.iter().zip(&self.current))
            .map(|(table, recipe)| request.resolve(table, recipe.as_ref()))
            .collect::<Result<_>>()?;
        Ok(request)
    }
}
