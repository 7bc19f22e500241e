//! Communicators, and the agreement round that every collective call on one starts with.

mod agreement;
mod attributes;
mod call;
mod communicator;
mod fastbox;
mod inline;
mod keep;
mod tree;
mod tree_links;

pub(crate) use self::agreement::{Agreement, Arrival, POISONED, SECOND_ROUND, fingerprint};
pub use self::attributes::AttributeKey;
pub(crate) use self::call::Call;
pub(crate) use self::communicator::Comm;
pub(crate) use self::inline::InlineAgreement;
pub(crate) use self::keep::{Keep, Owner};
pub(crate) use self::tree::{Hop, Leg, Positions, Tree};
pub(crate) use self::tree_links::{LONGEST_TREE_MESSAGE, join_all};
