//! A question with what a build answered, and whether a later answer still holds all of it.

use super::release::Release;
use super::site::Site;
use crate::support::finish;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub struct Answer {
    /// `fencectl ARGS…`, `GET PATH`, or any other command.
    pub ask: Vec<String>,
    pub status: i32,
    /// The JSON values of the output, or else its lines.
    pub values: Vec<Value>,
    #[serde(skip)]
    pub stderr: String,
}

impl Answer {
    /// With the right answer in place of one that the upgrade notes name as wrong.
    pub fn corrected(mut self) -> Self {
        // Each fixture's policy allows loopback, which now covers a bind to every address.
        if self.ask.ends_with(&["listen".into(), "[::]:8080".into()]) {
            (self.status, self.values) = (0, vec![serde_json::json!({"verdict": "allow"})]);
        }
        self
    }

    /// Fails unless `new` is this answer, or this answer and more.
    #[track_caller]
    pub fn assert_kept_by(self, new: Answer) {
        let Self { ask, status, values, .. } = self;
        assert_eq!(new.status, status, "the status of {ask:?}\n{}{:#?}", new.stderr, new.values);
        if let Err(difference) = keeps(&new.values.into(), &values.into()) {
            panic!("{ask:?} no longer gives its released answer: {difference}\n{}", new.stderr);
        }
    }
}

/// Whether `new` has every field of `released` with the same value, and every list at its length.
pub fn keeps(new: &Value, released: &Value) -> Result<(), String> {
    match (new, released) {
        (Value::Object(new), Value::Object(released)) => {
            released.iter().try_for_each(|(name, released)| {
                let new = new.get(name).ok_or_else(|| format!(".{name} is gone"))?;
                keeps(new, released).map_err(|below| format!(".{name}{below}"))
            })
        }
        (Value::Array(new), Value::Array(released)) => {
            for (index, (new, released)) in new.iter().zip(released).enumerate() {
                keeps(new, released).map_err(|below| format!("[{index}]{below}"))?;
            }
            match (new.len(), released.len()) {
                (is, was) if is == was => Ok(()),
                (is, was) => Err(format!(" has {is} items, and had {was}")),
            }
        }
        _ if new == released => Ok(()),
        _ => Err(format!(" is {new}, and was {released}")),
    }
}

impl Release {
    #[track_caller]
    pub fn answers(&self, subject: &str) -> Vec<Answer> {
        let answers: Vec<_> =
            serde_json::from_str(&self.read(&format!("answers/{subject}.json"))).unwrap();
        assert!(!answers.is_empty(), "{} has no answers on {subject}", self.commit);
        answers
    }
}

impl Site {
    #[track_caller]
    pub fn ask(&self, words: &[impl AsRef<str>]) -> Answer {
        let words: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
        let (status, output, stderr) = if words[0] == "GET" {
            let response = self.get(words[1]);
            (response.status.into(), response.body, String::new())
        } else {
            let run = match words[0] {
                "fencectl" => self.fencectl(&words[1..]),
                program => finish(self.command(program).args(&words[1..])),
            };
            (run.status, run.stdout, run.stderr)
        };
        let json: Result<_, _> = serde_json::Deserializer::from_str(&output).into_iter().collect();
        let values = json.unwrap_or_else(|_| output.lines().map(Value::from).collect());
        Answer { ask: words.into_iter().map(String::from).collect(), status, values, stderr }
    }

    /// Asks each of a release's questions on a subject again, in order.
    #[track_caller]
    pub fn assert_answers_kept(&self, release: &Release, subject: &str) {
        for released in release.answers(subject) {
            let new = self.ask(&released.ask);
            released.corrected().assert_kept_by(new);
        }
    }
}
