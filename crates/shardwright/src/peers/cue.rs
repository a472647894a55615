//! A rank that has run out of batches does not know which call comes next, so it is told.
//!
//! It answers each announcement with "idle". The first busy rank then sends it a cue, from which it
//! makes the same call, and the busy ranks announce again. While none is idle, this costs nothing.

use super::vote::Header;
use super::{Message, Peers, Size};
use crate::error::Result;

/// Describes the call that this rank is in. The bytes mean nothing to the core.
pub type Prompter = Box<dyn Fn() -> Vec<u8> + Send>;

/// Where a header says whether its rank failed.
const IDLE: u64 = 2;

fn is_idle(header: &Header) -> bool {
    header[1] == IDLE
}

impl Peers {
    /// The cue for the busy ranks' next call, or `None` once every rank is idle.
    pub fn await_cue(&mut self) -> Result<Option<Vec<u8>>> {
        self.under_way = "join(), with no batches left".into();
        let headers = self.exchange_numbers(|_| [0, IDLE, 0, 0, 0])?;
        let Some(leader) = headers.iter().position(|header| !is_idle(header)) else {
            return Ok(None);
        };
        let bytes = self.receive_from(leader, 1)?[0] as usize;
        let cue = self.receive_from(leader, bytes.div_ceil(4))?;
        Ok(Some(bytemuck::cast_slice(&cue)[..bytes].to_vec()))
    }

    /// Whether any rank was idle, in which case the announcement must be made again.
    pub(super) fn cue_idle_ranks(&mut self, headers: &[Header]) -> Result<bool> {
        if !headers.iter().any(is_idle) {
            return Ok(false);
        }
        if headers[..self.rank].iter().all(is_idle) {
            let cue = self.prompter.as_ref().map(|prompter| prompter()).unwrap_or_default();
            for bytes in [&(cue.len() as u32).to_ne_bytes()[..], &cue] {
                let message =
                    |header| Message::from_bytes(if is_idle(header) { bytes } else { &[] });
                self.exchange(
                    headers.iter().map(message).collect(),
                    &vec![Size::default(); self.size],
                )?;
            }
        }
        Ok(true)
    }

    fn receive_from(&mut self, sender: usize, words: usize) -> Result<Message> {
        let mut sizes = vec![Size::default(); self.size];
        let outbox = sizes.iter().map(|&size| Message::new(size)).collect();
        sizes[sender] = Size::exact(words);
        Ok(self.exchange(outbox, &sizes)?.swap_remove(sender))
    }
}
