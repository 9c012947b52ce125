"""The strategies that split a block without a spec, and what is known about which one suits."""
