//! The options whose values are words.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::support::text::printable;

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
    /// What an adapter does with an update that nobody declared: a change that its engine recorded,
    /// or whole tensors rewritten with values that look like weights.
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
