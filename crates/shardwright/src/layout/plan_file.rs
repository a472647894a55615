//! A plan as JSON. `docs/layouts.md` specifies the format.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::draft::DraftBand;
use super::{Layout, Recipe, TileCount};
use crate::error::{Error, Result, ensure};

const VERSION: u64 = 1;

/// Its form is checked on reading. Its layouts are checked when they meet their tables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlanFile {
    version: u64,
    tables: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    bands: Vec<DraftBand>,
}

impl PlanFile {
    pub fn new<'a>(layouts: impl IntoIterator<Item = (&'a str, &'a Layout)>) -> Self {
        let entry = |(name, layout): (&str, &Layout)| Entry {
            name: name.to_owned(),
            bands: layout.bands().iter().map(DraftBand::from).collect(),
        };
        Self { version: VERSION, tables: layouts.into_iter().map(entry).collect() }
    }

    pub fn from_json(text: &str) -> Result<Self> {
        /// Read first, since a newer version may differ in everything else.
        #[derive(Deserialize)]
        #[serde(expecting = "an object with \"version\" and \"tables\"")]
        struct Versioned {
            version: u64,
        }
        let malformed = |error| Error::Plan(format!("this is not a plan's JSON: {error}."));
        let Versioned { version } = serde_json::from_str(text).map_err(malformed)?;
        ensure!(
            version == VERSION,
            Plan,
            "the plan has format version {version}, but this release reads version {VERSION}. \
             Upgrade Shardwright."
        );
        let plan: Self = serde_json::from_str(text).map_err(malformed)?;
        let (mut seen, mut count) = (HashSet::new(), TileCount::default());
        for Entry { name, bands } in &plan.tables {
            count.add(bands.iter().map(|band| band.tiles.len()).sum())?;
            ensure!(seen.insert(name), Plan, "the plan gives table {name:?} two layouts.");
        }
        Ok(plan)
    }

    pub(crate) fn into_recipes(self) -> impl Iterator<Item = Recipe> {
        self.tables.into_iter().map(|entry| Recipe::Bands(entry.bands))
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a plan holds only strings and integers")
    }
}
