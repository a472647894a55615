//! Fits the costs to timed steps, and keeps them in a file. `docs/planning.md` specifies it.

use std::env::var_os;
use std::io::ErrorKind;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::problem::Problem;
use super::{Costs, Question};
use crate::error::{Error, Result, ensure};

const VERSION: u64 = 1;
/// Names the file. If it is empty, the built-in costs are used.
const VARIABLE: &str = "SHARDWRIGHT_CALIBRATION";
/// How much a cost that is off its built-in value by a factor of 2 weighs against a probe that is
/// mispredicted by as much. It decides only what the probes cannot tell apart.
const PRIOR_WEIGHT: f64 = 0.01;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: u64,
    nanoseconds: Costs,
}

/// The file that the planner reads, if it exists.
pub fn calibration_path() -> Option<PathBuf> {
    if let Some(path) = var_os(VARIABLE) {
        return (!path.is_empty()).then(|| path.into());
    }
    let set = |name| var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")))?;
    Some(cache.join("shardwright/calibration.json"))
}

impl Costs {
    /// This machine's, or the built-in ones if it has never been calibrated.
    pub fn load() -> Result<Self> {
        let Some(path) = calibration_path() else { return Ok(Self::BUILT_IN) };
        let costs = match std::fs::read_to_string(&path) {
            Ok(text) => Self::from_json(&text),
            Err(error)
                if var_os(VARIABLE).is_none()
                    && (error.kind() == ErrorKind::NotFound || !path.exists()) =>
            {
                Ok(Self::BUILT_IN)
            }
            Err(error) => Err(Error::Plan(format!("cannot be read: {error}."))),
        };
        costs.map_err(|error| {
            error.reworded(|cause| {
                format!(
                    "the calibration {path:?} {cause} Run `shardwright calibrate`, or set \
                     {VARIABLE} to nothing for the built-in costs."
                )
            })
        })
    }

    pub(super) fn from_json(text: &str) -> Result<Self> {
        /// Read first, since a newer version may differ in everything else.
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let malformed = |error| Error::Plan(format!("is malformed: {error}."));
        let Versioned { version } = serde_json::from_str(text).map_err(malformed)?;
        ensure!(
            version == VERSION,
            Plan,
            "has format version {version}, but this release reads version {VERSION}."
        );
        let File { nanoseconds, .. } = serde_json::from_str(text).map_err(malformed)?;
        ensure!(nanoseconds.are_sane(), Plan, "has a cost that is negative, or over a minute.");
        Ok(nanoseconds)
    }

    pub fn to_json(self) -> String {
        let file = File { version: VERSION, nanoseconds: self };
        serde_json::to_string_pretty(&file).expect("costs are numbers")
    }
}

/// A model whose every table has a current layout, and the time that a step of it took.
#[derive(Deserialize)]
pub struct Probe {
    pub question: Question,
    pub seconds: f64,
}

impl Probe {
    /// How often the rank that is slowest under the built-in costs pays each measurable one.
    fn counts(&self) -> Result<[f64; Costs::MEASURABLE]> {
        let ledger = |costs| {
            let current = Problem::new(&self.question.request(costs)?)?.current();
            current.map(|c| c.ledger).ok_or_else(|| Error::Plan("a probe needs a plan.".into()))
        };
        let own = ledger(Costs::BUILT_IN)?.own;
        let slowest = (0..own.len()).max_by(|&a, &b| own[a].ns.total_cmp(&own[b].ns)).unwrap_or(0);
        let mut counts = [0.0; Costs::MEASURABLE];
        for (index, count) in counts.iter_mut().enumerate() {
            let mut unit = Costs::default();
            *unit.measurable()[index] = 1.0;
            *count = ledger(unit)?.of(slowest).ns;
        }
        Ok(counts)
    }
}

/// The costs that explain the probes best, and the seconds that they give for each.
///
/// It descends on the squared logarithms of the errors, one cost at a time, so none turns negative.
pub fn calibrate(probes: &[Probe], move_byte: f64) -> Result<(Costs, Vec<f64>)> {
    let counts: Vec<_> = probes.iter().map(Probe::counts).collect::<Result<_>>()?;
    let mut costs = Costs { move_byte, ..Costs::BUILT_IN };
    let prior = costs.measurable().map(|cost| *cost);
    let seconds = |values: [f64; Costs::MEASURABLE]| {
        let ns =
            move |counts: &[f64; _]| counts.iter().zip(values).map(|(n, v)| n * v).sum::<f64>();
        counts.iter().map(move |counts| ns(counts) / 1e9)
    };
    let misfit = |values: [f64; Costs::MEASURABLE]| {
        let errors = seconds(values).zip(probes).map(|(s, probe)| (s / probe.seconds).ln().powi(2));
        // A machine that is slower at everything is no surprise.
        let shifts: Vec<_> = values.iter().zip(prior).map(|(v, prior)| (v / prior).ln()).collect();
        let mean = shifts.iter().sum::<f64>() / shifts.len() as f64;
        errors.sum::<f64>() + PRIOR_WEIGHT * shifts.iter().map(|s| (s - mean).powi(2)).sum::<f64>()
    };
    let (mut values, mut factor) = (prior, 1.5_f64);
    while factor > 1.001 {
        let before = values;
        for index in 0..values.len() {
            for factor in [factor, 1.0 / factor] {
                let mut trial = values;
                trial[index] *= factor;
                values = if misfit(trial) < misfit(values) - 1e-9 { trial } else { values };
            }
        }
        factor = if values == before { factor.sqrt() } else { factor };
    }
    costs.measurable().into_iter().zip(values).for_each(|(cost, value)| *cost = value);
    // The other stores share the host's work.
    costs.ssd = super::model::Kernels { row: costs.ssd.row, ..costs.cpu };
    costs.cuda.id = costs.cpu.id;
    costs.cuda.bag_byte += costs.cpu.bag_byte - Costs::BUILT_IN.cpu.bag_byte;
    ensure!(costs.are_sane(), Plan, "the timings make no sense. Try again on an idle machine.");
    Ok((costs, seconds(values).collect()))
}
