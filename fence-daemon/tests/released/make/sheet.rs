//! Collecting a release's answers, less what a later one is free to change.

use crate::save;
use crate::shared::answer::Answer;
use crate::shared::release::Release;
use crate::shared::site::Site;
use serde_json::{Map, Value, json};

pub struct Sheet<'a> {
    site: &'a Site,
    answers: Vec<Answer>,
}

impl<'a> Sheet<'a> {
    pub fn new(site: &'a Site) -> Self {
        Self { site, answers: Vec::new() }
    }

    /// Fails unless the answer has one of these statuses, so that no mistake becomes a fixture.
    #[track_caller]
    pub fn ask(&mut self, statuses: &[i32], words: &[&str]) -> &mut Answer {
        let answer = self.site.ask(words);
        let Answer { status, values, stderr, .. } = &answer;
        assert!(statuses.contains(status), "{words:?} gave {status}: {values:#?}\n{stderr}");
        self.answers.push_mut(answer)
    }

    /// One value a line, for people who read it.
    pub fn save(self, release: &Release, subject: &str) {
        let text = |Answer { ask, status, values, .. }| {
            let values: Vec<_> = values.iter().map(|value| format!("\n  {value}")).collect();
            format!(r#"{{"ask":{},"status":{status},"values":[{}]}}"#, json!(ask), values.join(","))
        };
        let answers: Vec<_> = self.answers.into_iter().map(text).collect();
        save(
            release,
            &format!("answers/{subject}.json"),
            format!("[\n{}\n]\n", answers.join(",\n")),
        );
    }
}

impl Answer {
    /// Keeps only these fields of each value, or of each item if it is a list.
    pub fn only(&mut self, fields: &[&str]) -> &mut Self {
        for value in &mut self.values {
            let items = match value {
                Value::Array(items) => items.as_mut_slice(),
                value => std::slice::from_mut(value),
            };
            for object in items.iter_mut().filter_map(Value::as_object_mut) {
                object.retain(|name, _| fields.contains(&&**name));
            }
        }
        self
    }

    /// Drops these fields at any depth.
    pub fn without(&mut self, fields: &[&str]) -> &mut Self {
        self.edit(&|object| object.retain(|name, _| !fields.contains(&&**name)))
    }

    /// Changes each object, at any depth.
    pub fn edit(&mut self, change: &dyn Fn(&mut Map<String, Value>)) -> &mut Self {
        self.values.iter_mut().for_each(|value| edit(value, change));
        self
    }
}

fn edit(value: &mut Value, change: &dyn Fn(&mut Map<String, Value>)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| edit(item, change)),
        Value::Object(object) => {
            change(object);
            object.values_mut().for_each(|field| edit(field, change));
        }
        _ => {}
    }
}
