//! An error is shared before it is raised: a rank that raised alone would leave the others waiting.
//!
//! Every operation starts with one small message of a fixed size to every peer, whatever the
//! operation is. So ranks that are in different calls find that out, rather than misread each other.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::{Message, Peers, Size};
use crate::error::{Error, Result};

/// What a rank is doing.
pub struct Operation<'a> {
    /// A phrase that can follow "during". It must be the same on every rank.
    pub name: String,
    /// The kind of error for ranks whose facts differ.
    pub error: fn(String) -> Error,
    /// Digests of whatever else must be the same on every rank.
    pub facts: Vec<u64>,
    /// Says what a fact is about, given its index.
    pub describe: &'a (dyn Fn(usize) -> String + Sync),
}

impl Operation<'_> {
    pub fn new(name: impl Into<String>, error: fn(String) -> Error) -> Self {
        Self { name: name.into(), error, facts: Vec::new(), describe: &|_| String::new() }
    }
}

/// What one rank tells one other as an operation starts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Announcement {
    /// Of the message that follows.
    pub size: Size,
    /// A number whose meaning is the operation's own.
    pub token: u64,
}

/// The operation's digest, whether the rank failed, and its [`Announcement`].
pub(super) type Header = [u64; 5];

/// A rank's account of itself, sent only once something is known to be wrong.
#[derive(Serialize, Deserialize)]
struct Testimony {
    name: String,
    facts: Vec<u64>,
    error: Option<Error>,
}

impl Peers {
    /// Returns this rank's value if every rank has one, and otherwise the same error on all.
    pub fn agree<T>(&mut self, operation: &Operation<'_>, outcome: Result<T>) -> Result<T> {
        Ok(self.announce(operation, outcome, |_, _| Announcement::default())?.0)
    }

    /// Like [`agree`](Self::agree), and also tells each peer something. Returns what each told us.
    pub fn announce<T>(
        &mut self,
        operation: &Operation<'_>,
        outcome: Result<T>,
        to_peer: impl Fn(&T, usize) -> Announcement,
    ) -> Result<(T, Vec<Announcement>)> {
        if let Err(error @ Error::Lost(_)) = outcome {
            return Err(error);
        }
        self.under_way.clone_from(&operation.name);
        let digest = XxHash3_64::oneshot(operation.name.as_bytes())
            ^ XxHash3_64::oneshot(bytemuck::cast_slice(&operation.facts));
        let failed = u64::from(outcome.is_err());
        let header = |peer| -> Header {
            let Announcement { size, token } =
                outcome.as_ref().map(|value| to_peer(value, peer)).unwrap_or_default();
            [digest, failed, size.words as u64, size.exact_words as u64, token]
        };
        let mut headers = self.exchange_numbers(header)?;
        while self.cue_idle_ranks(&headers)? {
            headers = self.exchange_numbers(header)?;
        }

        if headers.iter().any(|header| header[..2] != [digest, 0]) {
            let (name, facts) = (operation.name.clone(), operation.facts.clone());
            let testimonies = self.share(&Testimony { name, facts, error: outcome.err() })?;
            return Err(verdict(operation, &testimonies));
        }
        let announcements = headers.iter().map(|&[_, _, words, exact_words, token]| Announcement {
            size: Size { words: words as usize, exact_words: exact_words as usize },
            token,
        });
        Ok((outcome?, announcements.collect()))
    }

    /// Every rank's value, by rank. Call it only within an operation that all have agreed to.
    pub fn share<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        let garbled = |error| Error::Call(format!("the ranks run different releases: {error}."));
        let json = serde_json::to_vec(value).map_err(garbled)?;
        let outbox: Vec<_> = (0..self.size).map(|_| Message::from_bytes(&json)).collect();
        let lengths = self.exchange_numbers(|peer| [outbox[peer].len() as u64])?;
        let sizes: Vec<_> = lengths.iter().map(|&[words]| Size::exact(words as usize)).collect();
        (self.exchange(outbox, &sizes)?.iter())
            .map(|message| serde_json::from_slice(bytemuck::cast_slice(message)).map_err(garbled))
            .collect()
    }

    pub(super) fn exchange_numbers<const N: usize>(
        &mut self,
        to_peer: impl Fn(usize) -> [u64; N],
    ) -> Result<Vec<[u64; N]>> {
        let message = |peer| Message::from_bytes(bytemuck::cast_slice(&to_peer(peer)));
        let outbox = (0..self.size).map(message).collect();
        let inbox = self.exchange(outbox, &vec![Size::exact(2 * N); self.size])?;
        let numbers = |message: &Message| std::array::from_fn(|i| bytemuck::cast_slice(message)[i]);
        Ok(inbox.iter().map(numbers).collect())
    }
}

/// The same words on every rank, since all have the same testimonies.
fn verdict(operation: &Operation<'_>, testimonies: &[Testimony]) -> Error {
    let ranks = || testimonies.iter().enumerate();
    let first = &testimonies[0];
    if let Some((rank, other)) = ranks().find(|(_, other)| other.name != first.name) {
        return Error::Mismatch(format!(
            "the ranks are in different calls: rank 0 is in {}, but rank {rank} is in {}. Every \
             rank must make the same calls in the same order.",
            first.name, other.name
        ));
    }
    if let Some((rank, error)) = ranks().find_map(|(rank, t)| Some((rank, t.error.clone()?))) {
        let everywhere = testimonies.iter().all(|other| other.error.as_ref() == Some(&error));
        // A batch's error names its rank already.
        if everywhere || matches!(error, Error::Batch(_)) {
            return error;
        }
        return error.reworded(|cause| format!("on rank {rank}, {cause}"));
    }
    let (rank, other) = ranks().find(|(_, other)| other.facts != first.facts).unwrap_or((0, first));
    let fact = first.facts.iter().zip(&other.facts).take_while(|(a, b)| a == b).count();
    (operation.error)(format!(
        "in {}, rank {rank} differs from rank 0 in {}. It must be the same on every rank.",
        first.name,
        (operation.describe)(fact)
    ))
}
