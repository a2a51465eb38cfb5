//! Lines and events wait here until their thread holds nothing, so that a handler may call anything.

use std::sync::Arc;

use crate::config::Config;
use crate::log::Line;
use crate::report::Event;
use crate::support::forks::{self, Lock};

/// What one thread's calls have to tell the user.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct News {
    /// For the log.
    pub lines: Vec<Line>,
    /// For `on_event`.
    pub events: Vec<Event>,
}

pub(super) struct Queue {
    waiting: Lock<Vec<(u64, News)>>,
    /// With the user's handlers; `None` if a binding fetches the news.
    config: Option<Config>,
}

impl Queue {
    pub fn new(config: &Config) -> Arc<Self> {
        let config = config.runtime.is_none().then(|| config.clone());
        Arc::new(Self { waiting: Lock::default(), config })
    }

    pub fn is_automatic(&self) -> bool {
        self.config.is_some()
    }

    /// Makes a guard tell this queue.
    pub fn connect(self: &Arc<Self>, config: Config) -> Config {
        let (for_lines, for_events) = (self.clone(), self.clone());
        let has_handler = config.on_event.is_some();
        let config =
            config.on_line(move |line| for_lines.add(|news| news.lines.push(line.clone())));
        match has_handler {
            true => {
                config.on_event(move |event| for_events.add(|news| news.events.push(event.clone())))
            }
            false => config,
        }
    }

    fn add(&self, add: impl FnOnce(&mut News)) {
        let (mut waiting, me) = (self.waiting.lock(), forks::thread_number());
        let index = waiting.iter().position(|(thread, _)| *thread == me).unwrap_or_else(|| {
            waiting.push((me, News::default()));
            waiting.len() - 1
        });
        add(&mut waiting[index].1);
    }

    pub fn take(&self) -> Option<News> {
        let mut waiting = self.waiting.lock();
        let index = waiting.iter().position(|(thread, _)| *thread == forks::thread_number())?;
        Some(waiting.swap_remove(index).1)
    }

    pub fn deliver(&self) {
        if let Some(config) = &self.config
            && let Some(News { lines, events }) = self.take()
        {
            config.tell(&lines, &events);
        }
    }
}
