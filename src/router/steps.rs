//! Flattens nested steps into one list, so that they can be run by a loop with an index.

use http::Method;

use super::route::Route;
use crate::{
    config::{AfterStep, Builtin, Condition, KeyPath, Predicate, Rules, Step, Template},
    session::Session,
};

/// One step in the flattened list.
pub struct CompiledStep {
    /// The step without its `apply` and its nested steps. The nested steps follow it in the list.
    pub step: Step,
    /// Where the step is in the config.
    pub path: KeyPath,
    /// The route that results from the step's `apply`.
    pub applied: Option<Box<Route>>,
    /// The index to continue at if the step is not taken, which is just past its nested steps.
    pub end: usize,
    /// Set if the step's `if` holds only for this method. Every nginx.conf has such a step, for
    /// TRACE, so other requests skip it without evaluating the condition.
    only_method: Option<Method>,
}

impl CompiledStep {
    /// Flattens the `steps` of the table at `parent`. `compile` makes a route from the position and
    /// the rules of an `apply`.
    pub(super) fn flatten(
        parent: &KeyPath,
        steps: &[Step],
        compile: &dyn Fn(KeyPath, &Rules) -> Route,
    ) -> Vec<Self> {
        let mut list = Vec::with_capacity(steps.len());
        Self::flatten_into(parent, steps, compile, &mut list);
        list
    }

    fn flatten_into(
        parent: &KeyPath,
        steps: &[Step],
        compile: &dyn Fn(KeyPath, &Rules) -> Route,
        list: &mut Vec<Self>,
    ) {
        for (number, step) in steps.iter().enumerate() {
            let path = parent.key("steps").index(number);
            let index = list.len();
            let applied =
                step.apply.as_deref().map(|rules| Box::new(compile(path.key("apply"), rules)));
            list.push(Self {
                step: Step { steps: Vec::new(), apply: None, ..step.clone() },
                path: path.clone(),
                applied,
                end: 0,
                only_method: step.r#if.as_ref().and_then(required_method),
            });
            Self::flatten_into(&path, &step.steps, compile, list);
            // `then` takes effect after the nested steps, so it becomes a step of its own behind
            // them.
            if !step.steps.is_empty() && step.then != AfterStep::Next {
                let then = std::mem::take(&mut list[index].step.then);
                list.push(Self {
                    step: Step { then, ..Step::default() },
                    path,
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
            session.explain(|explanation| self.explain(session, explanation));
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
