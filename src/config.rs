//! The guard's options.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use wildmatch::WildMatch;

use crate::backend::Engine;
use crate::error::{Error, Result};
use crate::guard::Line;
use crate::report::Event;
use crate::text::printable;

/// Declares an option whose values are words, with its parser and its printer.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident = $option:literal {
        $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)+ })
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Error::Invalid(format!(
                        "unknown {} `{}`; use {}", $option, printable(text), [$($word),+].join(" or ")
                    ))),
                }
            }
        }
    };
}

choice! {
    /// What a scan looks for, and how it repairs.
    Policy = "policy" {
        /// Sees any change to any tensor, and repairs it bit for bit from check data.
        #[default]
        Exact = "exact",
        /// Sees outliers, NaN and Inf in float tensors, and repairs their exponents approximately.
        ZScore = "zscore",
    }
}

choice! {
    /// When median and MAD are computed.
    Statistics = "statistics" {
        /// Once, when sealing. The bounds take in every sealed value.
        #[default]
        Sealed = "sealed",
        /// On every scan, for policy `zscore`. Legitimate outliers are then rewritten too.
        Live = "live",
    }
}

choice! {
    /// What policy `exact` does with damage that it cannot repair.
    OnFailure = "on_failure" {
        /// Leave it as found, and fail every forward until the weights are reloaded.
        #[default]
        Error = "error",
        /// Repair the exponents of its outliers and go on, saying so in every report.
        Approximate = "approximate",
    }
}

choice! {
    /// What an adapter does with an update that the tensor library recorded but nobody declared.
    OnUpdate = "on_update" {
        /// Write nothing, and fail with [`WeightsChanged`](crate::WeightsChanged).
        #[default]
        Error = "error",
        /// Accept the new weights.
        Reseal = "reseal",
        /// Treat the update as a fault.
        Repair = "repair",
    }
}

type EventHandler = Arc<dyn Fn(&Event) + Send + Sync>;
type LineHandler = Arc<dyn Fn(&Line) + Send + Sync>;

/// The guard's options: `Config::default().policy(Policy::ZScore).threshold(500.0)`.
#[derive(Clone)]
#[must_use]
pub struct Config {
    pub(crate) policy: Policy,
    pub(crate) threshold: f64,
    pub(crate) statistics: Statistics,
    pub(crate) on_failure: OnFailure,
    pub(crate) on_update: OnUpdate,
    pub(crate) on_event: Option<EventHandler>,
    /// Takes the place of `tracing`, for a binding whose language has its own logging.
    pub(crate) on_line: Option<LineHandler>,
    pub(crate) scan_fraction: f64,
    pub(crate) recheck: bool,
    pub(crate) scrub_rate: Option<f64>,
    pub(crate) seal: Option<PathBuf>,
    /// Tensors that the adapter knows to be in no checkpoint, and so in no seal.
    pub(crate) unsaved: Vec<String>,
    include: Vec<WildMatch>,
    exclude: Vec<WildMatch>,
    /// Tests pin the back end and the keys, to compare back ends bit for bit.
    pub(crate) engine: Option<Engine>,
    pub(crate) seed: Option<u64>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            threshold: 1000.0,
            statistics: Statistics::default(),
            on_failure: OnFailure::default(),
            on_update: OnUpdate::default(),
            on_event: None,
            on_line: None,
            scan_fraction: 1.0,
            recheck: false,
            scrub_rate: None,
            seal: None,
            unsaved: Vec::new(),
            include: Vec::new(),
            exclude: Vec::new(),
            engine: None,
            seed: None,
        }
    }
}

impl Config {
    /// Sets the policy. The default is `exact`.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Sets the z-score, |w − median| / MAD, over which a value is an outlier. The default is 1000.
    pub fn threshold(self, threshold: f64) -> Self {
        Self { threshold, ..self }
    }

    /// Sets when median and MAD are computed. The default is `sealed`.
    pub fn statistics(self, statistics: Statistics) -> Self {
        Self { statistics, ..self }
    }

    /// Sets what happens to damage beyond repair. The default is `error`.
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure, ..self }
    }

    /// Sets what happens to undeclared updates. The default is `error`.
    pub fn on_update(self, on_update: OnUpdate) -> Self {
        Self { on_update, ..self }
    }

    /// Calls `handler` for each event, on the thread that scanned, with no lock of the guard held.
    pub fn on_event(self, handler: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self { on_event: Some(Arc::new(handler)), ..self }
    }

    /// Has each forward scan at most this share of the tiles, in rotation, so that a flip is found
    /// within ⌈1 / share⌉ forwards. The default, 1, scans the whole model on every forward.
    ///
    /// Once a share shows damage, the whole model is scanned until it is clean.
    pub fn scan_fraction(self, share: f64) -> Self {
        Self { scan_fraction: share, ..self }
    }

    /// Scans again after each forward, and accepts its answer only if no weight has changed
    /// meanwhile, whichever thread repaired it. `Guarded` tries a forward three times, and
    /// [`Guard::finish`](crate::Guard::finish) returns a retryable error. The default is `false`.
    pub fn recheck(self, recheck: bool) -> Self {
        Self { recheck, ..self }
    }

    /// Starts a thread that reads the weights at this many bytes a second and repairs them, so that
    /// an idle model does not collect damage. By default there is none.
    pub fn scrub_rate(self, bytes_per_second: f64) -> Self {
        Self { scrub_rate: Some(bytes_per_second), ..self }
    }

    /// Checks the tensors against the file that `bitmend seal` wrote for their checkpoint, and
    /// repairs them, before they are first sealed in memory. Later updates are not checked.
    ///
    /// Tensors are matched by name and compared in logical order, whatever their strides. A seal
    /// of another model or dtype is an error, and so is damage beyond repair, whatever
    /// `on_failure` says. Repairs count in the stats and go to `on_event`.
    pub fn seal(self, path: impl Into<PathBuf>) -> Self {
        Self { seal: Some(path.into()), ..self }
    }

    /// Guards only tensors whose whole name matches this pattern or another included one.
    /// `*` stands for any text and `?` for one character.
    pub fn include(mut self, pattern: &str) -> Self {
        self.include.push(WildMatch::new(pattern));
        self
    }

    /// Leaves out tensors whose whole name matches this pattern, included or not.
    pub fn exclude(mut self, pattern: &str) -> Self {
        self.exclude.push(WildMatch::new(pattern));
        self
    }

    /// Why the patterns leave this tensor out, if they do.
    pub(crate) fn leaves_out(&self, name: &str) -> Option<String> {
        if let Some(pattern) = self.exclude.iter().find(|pattern| pattern.matches(name)) {
            return Some(format!("excluded by `{pattern}`"));
        }
        let included = self.include.is_empty() || self.include.iter().any(|p| p.matches(name));
        (!included).then(|| "matches no `include` pattern".to_owned())
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if !(self.threshold.is_finite() && self.threshold > 0.0) {
            let threshold = self.threshold;
            return Err(Error::Invalid(format!(
                "threshold must be a positive, finite number, not {threshold}"
            )));
        }
        if self.statistics == Statistics::Live && self.policy != Policy::ZScore {
            return Err(Error::Invalid(
                "statistics `live` needs policy `zscore`: `exact` compares digests, not bounds"
                    .into(),
            ));
        }
        if !(self.scan_fraction > 0.0 && self.scan_fraction <= 1.0) {
            return Err(Error::Invalid(format!(
                "scan_fraction must be over 0 and at most 1, not {}",
                self.scan_fraction
            )));
        }
        if let Some(rate) = self.scrub_rate.filter(|rate| !(rate.is_finite() && *rate >= 1.0)) {
            return Err(Error::Invalid(format!(
                "scrub_rate must be a finite number of bytes a second, 1 or more, not {rate}"
            )));
        }
        if self.statistics == Statistics::Live
            && (self.scan_fraction < 1.0 || self.scrub_rate.is_some())
        {
            return Err(Error::Invalid(
                "statistics `live` reads the whole model on every scan, so it goes with neither \
                 scan_fraction nor scrub_rate"
                    .into(),
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("policy", &self.policy)
            .field("threshold", &self.threshold)
            .field("statistics", &self.statistics)
            .field("on_failure", &self.on_failure)
            .field("on_update", &self.on_update)
            .field("scan_fraction", &self.scan_fraction)
            .field("recheck", &self.recheck)
            .field("scrub_rate", &self.scrub_rate)
            .field("seal", &self.seal)
            .finish_non_exhaustive()
    }
}
