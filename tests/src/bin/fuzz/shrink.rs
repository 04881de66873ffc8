//! Making a failing graph small.

use anyhow::Result;

use crate::trial::guarded;
use symfuse_tests::generator::Recipe;

/// The simplest recipe for which `fails` holds that is found from `recipe` with `tries` graphs.
pub fn shrink(mut recipe: Recipe, mut tries: usize, mut fails: impl FnMut(&mut Recipe) -> bool) -> Recipe {
    let spelled = |recipe: &mut Recipe| guarded(|| describe(recipe, "")).ok();
    let mut text = spelled(&mut recipe);
    let mut attempt = |recipe: &mut Recipe, change: &dyn Fn(&mut Recipe)| {
        let mut candidate = recipe.clone();
        change(&mut candidate);
        let new = spelled(&mut candidate);
        let is_simpler =
            new.as_ref().zip(text.as_ref()).is_none_or(|(new, old)| new != old && new.len() <= old.len() + 8);
        if is_simpler && tries > 0 {
            tries -= 1;
            if fails(&mut candidate) {
                (*recipe, text) = (candidate, new);
            }
        }
    };
    for _ in 0..2 {
        for step in (1..recipe.tapes.len()).rev() {
            attempt(&mut recipe, &|it| it.tapes.truncate(step));
        }
        for step in (1..recipe.tapes.len()).rev() {
            attempt(&mut recipe, &|it| {
                it.tapes = [&it.tapes[..step.min(it.tapes.len())], it.tapes.get(step + 1..).unwrap_or(&[])].concat()
            });
        }
        for tape in 0..recipe.tapes.len() {
            for at in 0..recipe.tapes.get(tape).map_or(0, |it| it.choices.borrow().len()) {
                attempt(&mut recipe, &|it| {
                    it.tapes.get(tape).and_then(|it| it.choices.borrow_mut().get_mut(at).map(|choice| *choice = 0));
                });
            }
        }
    }
    recipe
}

/// The graph as a RON file, whose comments say what is wrong and how to see it.
pub fn describe(recipe: &mut Recipe, problem: &str) -> Result<String> {
    let made = recipe.make(|_| ())?;
    let sizes: String = made.feed.sizes()?.iter().map(|(name, value)| format!(" --size {name}={value}")).collect();
    let usual = format!("{:#?}", symfuse::Options::default());
    let options = format!("{:#?}", made.options);
    let unusual: String = options.lines().filter(|line| !usual.contains(line)).map(|line| line.trim()).collect();
    let tuning = if made.tuning == 0 { "" } else { " kernels other than the first candidates" };
    let head = format!("Seed {}: {problem}\nsymfuse check FILE{sizes}\nOptions: {unusual}{tuning}", recipe.seed);
    Ok(head.lines().take(40).map(|line| format!("// {line}\n")).collect::<String>() + &made.graph.to_ron()?)
}
