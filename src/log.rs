//! The lines of the operator's log.

/// One line for the operator's log.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Line {
    /// What it is about, such as `repair`, `recurring` or `unrecoverable`.
    pub kind: &'static str,
    /// The whole message.
    pub text: String,
}

impl Line {
    /// For adapters: a line of their own.
    pub fn new(kind: &'static str, text: impl Into<String>) -> Self {
        Self { kind, text: text.into() }
    }

    /// True if the operator has to act. All other lines are warnings.
    pub fn is_error(&self) -> bool {
        matches!(self.kind, "recurring" | "unrecoverable" | "stuck" | "no-backup")
    }

    pub(crate) fn trace(&self) {
        let Self { kind, text } = self;
        if self.is_error() {
            tracing::error!(target: "bitmend", kind, "{text}");
        } else {
            tracing::warn!(target: "bitmend", kind, "{text}");
        }
    }
}
