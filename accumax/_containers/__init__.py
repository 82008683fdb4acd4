"""The pytree types that travel from the gradient to the update, and how options address their tensors."""
