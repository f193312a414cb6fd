//! Flattens nested steps into one list, so that they can be run by a loop with an index.

use http::Method;

use super::route::Route;
use crate::{
    config::{AfterStep, Builtin, Condition, Predicate, Rules, Step, Template},
    session::Session,
};

/// One step in the flattened list.
pub struct CompiledStep {
    /// The step without its `apply` and its nested steps. The nested steps follow it in the list.
    pub step: Step,
    /// The route that results from the step's `apply`.
    pub applied: Option<Box<Route>>,
    /// The index to continue at if the step is not taken, which is just past its nested steps.
    pub end: usize,
    /// Set if the step's `if` holds only for this method. Every nginx.conf has such a step, for
    /// TRACE, so other requests skip it without evaluating the condition.
    only_method: Option<Method>,
}

impl CompiledStep {
    /// Flattens `steps`. `compile` makes a route from the rules in an `apply`.
    pub(super) fn flatten(steps: &[Step], compile: &dyn Fn(&Rules) -> Route) -> Vec<Self> {
        let mut list = Vec::new();
        Self::flatten_into(steps, compile, &mut list);
        list
    }

    fn flatten_into(steps: &[Step], compile: &dyn Fn(&Rules) -> Route, list: &mut Vec<Self>) {
        for step in steps {
            let index = list.len();
            let applied = step.apply.as_deref().map(compile).map(Box::new);
            list.push(Self {
                step: Step { steps: Vec::new(), apply: None, ..step.clone() },
                applied,
                end: 0,
                only_method: step.r#if.as_ref().and_then(required_method),
            });
            Self::flatten_into(&step.steps, compile, list);
            // `then` takes effect after the nested steps, so it becomes a step of its own behind
            // them.
            if !step.steps.is_empty() && step.then != AfterStep::Next {
                let then = std::mem::take(&mut list[index].step.then);
                list.push(Self {
                    step: Step { then, ..Step::default() },
                    applied: None,
                    end: list.len() + 1,
                    only_method: None,
                });
            }
            list[index].end = list.len();
        }
    }

    /// Returns `false` if the step is certainly not taken for a request with `method`.
    pub fn may_apply_to(&self, method: &Method) -> bool {
        self.only_method.as_ref().is_none_or(|only| only == method)
    }

    /// Returns whether the step is taken, and if so sets its variables. A condition that tests for
    /// a file counts as satisfied: the caller has to check those.
    pub fn try_take(&self, session: &Session) -> bool {
        let step = &self.step;
        let is_taken = step.r#if.as_ref().is_none_or(|condition| session.holds(condition))
            && step.unless.as_ref().is_none_or(|condition| {
                matches!(condition, Condition::Exists(..)) || !session.holds(condition)
            })
            && step.regex.as_ref().is_none_or(|regex| session.path_matches(regex));
        if is_taken {
            for (name, value) in step.set.iter() {
                session.set_variable(name, session.evaluate(value));
            }
        }
        is_taken
    }
}

/// Returns the method that `condition` compares `$method` with, if that is all that it does.
fn required_method(condition: &Condition) -> Option<Method> {
    let Condition::Value(value, Predicate::Equals(others)) = condition else { return None };
    let [other] = &others[..] else { return None };
    if *value != Template::from(Builtin::Method) {
        return None;
    }
    other.as_literal()?.parse().ok()
}
