import { mathsOption } from "../option.js";
import { boolean, nullable, number } from "../value-types.js";

export const expertOptions = {
  router_aux_loss_coef: mathsOption(
    nullable(number({ min: 0 })),
    null,
    "Weight of the loss that balances the experts' load. Unset, it is the model's own, usually 0.001.",
  ),
  router_replay: mathsOption(
    nullable(boolean),
    null,
    "Train each token with the experts that sampled it. Unset, it is on for a model with experts.",
  ),
};
