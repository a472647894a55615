//! Talking to the other ranks, over a transport that the caller supplies.

mod cue;
mod message;
mod vote;

pub use cue::Prompter;
pub use message::{Message, Size};
pub use vote::{Announcement, Operation};

use crate::error::{Error, Result};
use crate::memory::Span;

/// Names one [`Wire::post`].
#[derive(Clone, Copy, Debug)]
pub struct Ticket(pub u64);

/// Moves bytes between ranks. Messages from one rank to another arrive in the order posted, and
/// both sides always give the same size. An error says what the transport reported.
pub trait Wire: Send {
    /// Starts sends and receives, each `(peer, bytes)`. It keeps the spans until they are done.
    fn post(
        &mut self,
        sends: Vec<(usize, Span)>,
        receives: Vec<(usize, Span)>,
    ) -> Result<Ticket, String>;

    /// Blocks until that post and all before it are done, or until a time-out.
    fn wait(&mut self, ticket: Ticket) -> Result<(), String>;
}

pub struct Peers {
    pub rank: usize,
    pub size: usize,
    /// Whether the inexact part of a message travels as bfloat16.
    pub rounds_rows: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// Set while other ranks may be idle.
    pub prompter: Option<Prompter>,
    wire: Box<dyn Wire>,
    /// The last operation announced, for when the transport fails.
    under_way: String,
    lost: Option<Error>,
}

/// Messages on their way. It may be dropped: the transport completes them all the same.
pub struct InFlight {
    ticket: Option<Ticket>,
    inbox: Vec<Message>,
    _outbox: Vec<Message>,
}

impl Peers {
    pub fn new(rank: usize, size: usize, wire: Box<dyn Wire>) -> Self {
        let (bytes_sent, bytes_received, under_way) = (0, 0, String::new());
        Self {
            rank,
            size,
            rounds_rows: false,
            bytes_sent,
            bytes_received,
            prompter: None,
            wire,
            under_way,
            lost: None,
        }
    }

    /// Starts sending `outbox[peer]` to each peer, and receiving a message of `sizes[peer]`. This
    /// rank's message to itself never meets the transport, nor does an empty one.
    pub fn post(&mut self, mut outbox: Vec<Message>, sizes: &[Size]) -> Result<InFlight> {
        let (rank, rounds) = (self.rank, self.rounds_rows);
        let mut inbox: Vec<_> = (sizes.iter().enumerate())
            .map(|(peer, &size)| Message::new(if peer == rank { Size::default() } else { size }))
            .collect();
        std::mem::swap(&mut inbox[rank], &mut outbox[rank]);
        if rounds {
            outbox.iter_mut().for_each(Message::round);
        }
        let spans = |messages: &mut [Message]| {
            (messages.iter_mut().enumerate())
                .filter(|(peer, message)| *peer != rank && !message.is_empty())
                .map(|(peer, message)| (peer, message.lend(rounds)))
                .collect()
        };
        let ticket = self.post_spans(spans(&mut outbox), spans(&mut inbox))?;
        Ok(InFlight { ticket, inbox, _outbox: outbox })
    }

    /// The messages, by sender.
    pub fn wait(&mut self, flight: InFlight) -> Result<Vec<Message>> {
        self.wait_for(flight.ticket)?;
        let mut inbox = flight.inbox;
        if self.rounds_rows {
            let others = inbox.iter_mut().enumerate().filter(|(peer, _)| *peer != self.rank);
            others.for_each(|(_, message)| message.widen());
        }
        Ok(inbox)
    }

    pub fn exchange(&mut self, outbox: Vec<Message>, sizes: &[Size]) -> Result<Vec<Message>> {
        let flight = self.post(outbox, sizes)?;
        self.wait(flight)
    }

    pub fn post_spans(
        &mut self,
        sends: Vec<(usize, Span)>,
        receives: Vec<(usize, Span)>,
    ) -> Result<Option<Ticket>> {
        if sends.is_empty() && receives.is_empty() {
            return Ok(None);
        }
        let bytes = |spans: &[(usize, Span)]| spans.iter().map(|s| s.1.bytes() as u64).sum::<u64>();
        self.bytes_sent += bytes(&sends);
        self.bytes_received += bytes(&receives);
        self.use_wire(|wire| wire.post(sends, receives)).map(Some)
    }

    pub fn wait_for(&mut self, ticket: Option<Ticket>) -> Result<()> {
        ticket.map_or(Ok(()), |ticket| self.use_wire(|wire| wire.wait(ticket)))
    }

    /// After one failure, nobody knows which messages arrived, so the wire is never used again.
    fn use_wire<T>(&mut self, act: impl FnOnce(&mut dyn Wire) -> Result<T, String>) -> Result<T> {
        if let Some(error) = &self.lost {
            return Err(error.clone());
        }
        act(self.wire.as_mut()).map_err(|cause| {
            let error = Error::Lost(format!(
                "rank {} lost contact with another rank during {}: {cause}. Its own tiles are \
                 intact, but the job cannot go on: restart it from a checkpoint.",
                self.rank, self.under_way
            ));
            self.lost.insert(error).clone()
        })
    }
}
