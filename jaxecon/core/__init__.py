"""The interface of a fitted model, and the step that turns any estimate into a `Fit`."""
