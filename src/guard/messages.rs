//! Lines and events wait here until their thread holds nothing, so that a handler may call anything.

use crate::log::Line;
use crate::report::Event;
use crate::support::forks::{self, Lock};

/// What one thread's calls have to tell the user.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Messages {
    /// For the log.
    pub lines: Vec<Line>,
    /// For `on_event`.
    pub events: Vec<Event>,
}

#[derive(Default)]
pub(super) struct PendingMessages(Lock<Vec<(u64, Messages)>>);

impl PendingMessages {
    pub fn add(&self, lines: Vec<Line>, events: &[Event]) {
        if lines.is_empty() && events.is_empty() {
            return;
        }
        let (mut waiting, me) = (self.0.lock(), forks::thread_number());
        let index = waiting.iter().position(|(thread, _)| *thread == me).unwrap_or_else(|| {
            waiting.push((me, Messages::default()));
            waiting.len() - 1
        });
        waiting[index].1.lines.extend(lines);
        waiting[index].1.events.extend_from_slice(events);
    }

    pub fn take(&self) -> Option<Messages> {
        let mut waiting = self.0.lock();
        let index = waiting.iter().position(|(thread, _)| *thread == forks::thread_number())?;
        Some(waiting.swap_remove(index).1)
    }
}
