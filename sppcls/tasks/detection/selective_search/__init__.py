"""The paper's proposals, and the stages that are fitted on them."""
