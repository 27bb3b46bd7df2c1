//! PPO's learner: an actor and a critic, how the actor samples, and the update of both.
//!
//! It holds no state and draws no random numbers. The host brings the weights, the noise and the
//! order of the minibatches, so a failed update changes nothing and a repeated one has the same bits.

mod act;
mod backend;
mod cpu;
#[cfg(feature = "python")]
mod gpu;
#[cfg(test)]
mod tests;
mod tower;
mod update;

#[cfg(feature = "python")]
pub(crate) use gpu::Gpu;
#[cfg(feature = "python")]
pub(crate) use update::{Experience, Optimizer, Settings, State, Update};

use crate::Result;
use crate::error::ensure;
use crate::nn::{Activation, Mlp};

/// The distribution that the actor's outputs describe.
#[derive(Debug, Clone)]
pub(crate) enum Head {
    /// The means of this many dimensions. Their `log_std` follows the actor's last layer.
    Gaussian(usize),
    /// The logits of independent choices of these sizes.
    Categorical(Vec<usize>),
}

impl Head {
    /// The numbers in an action.
    pub fn width(&self) -> usize {
        match self {
            Self::Gaussian(dimensions) => *dimensions,
            Self::Categorical(sizes) => sizes.len(),
        }
    }
}

/// The shapes of the two networks. Their parameters are one flat buffer, the actor's first.
#[derive(Debug, Clone)]
pub(crate) struct Model {
    pub actor: Mlp,
    pub critic: Mlp,
    pub head: Head,
}

impl Model {
    /// `hidden` has the actor's layer sizes, then the critic's.
    pub fn new(inputs: usize, hidden: [&[usize]; 2], activation: Activation, head: Head) -> Result<Self> {
        let outputs = match &head {
            Head::Gaussian(dimensions) => *dimensions,
            Head::Categorical(sizes) => {
                // Actions travel as `f32`, which holds every integer up to there.
                let sound = sizes.iter().all(|size| (1..=1 << 24).contains(size));
                ensure!(sound, "each choice must have from 1 to 2^24 actions, not {sizes:?}");
                sizes.iter().sum()
            }
        };
        let actor = Mlp::new(inputs, hidden[0], outputs, activation)?;
        Ok(Self { actor, critic: Mlp::new(inputs, hidden[1], 1, activation)?, head })
    }

    /// The actor's parameters, `log_std` included.
    pub fn actor_size(&self) -> usize {
        self.actor.size() + if let Head::Gaussian(dimensions) = self.head { dimensions } else { 0 }
    }

    pub fn size(&self) -> usize {
        self.actor_size() + self.critic.size()
    }

    /// The actor's and the critic's part of a flat buffer.
    fn split<'a>(&self, name: &str, flat: &'a [f32]) -> Result<[&'a [f32]; 2]> {
        ensure!(
            flat.len() == self.size(),
            "{name} has {} values, but the model has {}",
            flat.len(),
            self.size()
        );
        Ok(flat.split_at(self.actor_size()).into())
    }
}
