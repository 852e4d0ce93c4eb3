//! nearwire.
