//! Back ends.

#[derive(Debug, Clone, Copy)]
pub(crate) enum Engine {}
