//! Sums up a guard's state for an operator.

use super::scan;
use super::state::State;
use crate::config::Config;
use crate::report::{Condition, Health, list_damage};

impl State {
    pub(super) fn health(&self, config: &Config) -> Health {
        let (state, reason) = self.trouble(config).unzip();
        Health { state: state.unwrap_or_default(), reason, last_scan: self.last_scan }
    }

    /// The worst that is wrong.
    fn trouble(&self, config: &Config) -> Option<(Condition, String)> {
        let Some(seal) = &self.seal else {
            return Some((Condition::Failed, "the guard is detached".into()));
        };
        if let Some(error) = &self.tables_lost {
            return Some((Condition::Failed, error.to_string()));
        }
        let mut outcome = self.taints(config);
        for (shard, ledger) in seal.shards.iter().zip(&self.ledgers) {
            outcome.absorb(scan::standing(shard, ledger.lost_weights(shard), config));
        }
        outcome.explain(&self.books);
        let relapse = self.books.cells.error(seal);
        Some(match (outcome.verdict(), relapse) {
            (Err(error), _) => (Condition::Failed, error.to_string()),
            (_, Some(error)) if error.retryable => (Condition::Degraded, error.to_string()),
            (_, Some(error)) => (Condition::Failed, error.to_string()),
            (Ok(report), _) if !report.clean => {
                let damage = list_damage(&report.damaged);
                (Condition::Degraded, format!("the weights are approximate in {damage}"))
            }
            _ if self.books.has_guessed => {
                (Condition::Degraded, "some weights have been repaired approximately".into())
            }
            _ => {
                let problem = self.books.backup.as_ref()?.problem.as_ref()?;
                (Condition::Degraded, format!("the backup is incomplete: {problem}"))
            }
        })
    }
}
