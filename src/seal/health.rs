//! Sums up a guard's state for an operator.

use std::borrow::Cow;

use super::scan;
use super::state::State;
use crate::config::Config;
use crate::report::{Condition, Health, list_damage};

impl State {
    /// Brings `health` up to date, which allocates nothing while it stays as it is after a repair.
    pub(super) fn refresh(&self, health: &mut Health, config: &Config) {
        let (state, reason) = self.trouble(config).unzip();
        (health.state, health.last_scan) = (state.unwrap_or_default(), self.last_scan);
        if health.reason.as_deref() != reason.as_deref() {
            health.reason = reason.map(Cow::into_owned);
        }
    }

    /// The worst that is wrong.
    fn trouble(&self, config: &Config) -> Option<(Condition, Cow<'static, str>)> {
        let Some(seal) = &self.seal else {
            return Some((Condition::Failed, "the guard is detached".into()));
        };
        if let Some(error) = &self.tables_lost {
            return Some((Condition::Failed, error.to_string().into()));
        }
        let mut outcome = self.taints(config);
        for (shard, ledger) in seal.shards.iter().zip(&self.ledgers) {
            outcome.absorb(scan::standing(shard, ledger.lost_weights(shard), config));
        }
        outcome.explain(&self.books);
        let relapse = self.books.cells.error(seal);
        Some(match (outcome.verdict(), relapse) {
            (Err(error), _) => (Condition::Failed, error.to_string().into()),
            (_, Some(error)) if error.retryable => (Condition::Degraded, error.to_string().into()),
            (_, Some(error)) => (Condition::Failed, error.to_string().into()),
            (Ok(report), _) if !report.clean => {
                let damage = list_damage(&report.damaged);
                (Condition::Degraded, format!("the weights are approximate in {damage}").into())
            }
            _ if self.books.has_guessed => {
                (Condition::Degraded, "some weights have been repaired approximately".into())
            }
            _ => {
                let problem = self.books.backup.as_ref()?.problem.as_ref()?;
                (Condition::Degraded, format!("the backup is incomplete: {problem}").into())
            }
        })
    }
}
