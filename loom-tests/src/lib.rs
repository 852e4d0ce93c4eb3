//! The models are in `tests/models`. `scripts/loom` runs them, and `docs/verification.md` says
//! what they show.
