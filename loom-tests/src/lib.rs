//! The models are in `tests/models` and `tests/turns`. `scripts/loom` runs them, and
//! `docs/verification.md` says what they show.
