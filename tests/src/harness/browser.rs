//! Headless Chromium, driven through Playwright.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use serde_json::{Value, json};

use crate::sdk::root;

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Browser {
    pub fn at(url: &str) -> Self {
        let folders = std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect::<Vec<_>>();
        let mut programs = ["chromium", "google-chrome"]
            .into_iter()
            .flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
        let mut node = Command::new("node");
        node.current_dir(root().join("target/node"))
            .env("CHROMIUM", programs.find(|path| path.exists()).expect("run scripts/test"));
        node.args(["--input-type=module", "--eval", include_str!("../../node/browser.js")]);
        let mut child =
            node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("run scripts/test");
        let mut browser = Self { answers: BufReader::new(child.stdout.take().unwrap()), child };
        browser.go(url);
        browser
    }

    /// Evaluates a JavaScript expression about Playwright's `page`.
    #[track_caller]
    pub fn run(&mut self, expression: &str) -> Value {
        writeln!(self.child.stdin.as_ref().unwrap(), "{}", expression.replace('\n', " ")).unwrap();
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        let mut answer: Value = serde_json::from_str(&line).unwrap();
        assert!(answer["error"].is_null(), "{expression}: {}", answer["error"].as_str().unwrap());
        answer["value"].take()
    }

    pub fn go(&mut self, url: &str) {
        self.run(&format!("page.goto({}).then(() => null)", json!(url)));
    }

    /// Waits until the first such element is visible with text that matches, and returns its text.
    #[track_caller]
    pub fn sees(&mut self, selector: &str, pattern: &str) -> String {
        let element = format!(
            "page.locator({}).first().filter({{ hasText: new RegExp({}) }})",
            json!(selector),
            json!(pattern)
        );
        self.run(&format!("{element}.waitFor().then(() => {element}.innerText())"))
            .as_str()
            .unwrap()
            .into()
    }

    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        serde_json::from_value(
            self.run(&format!("page.locator({}).allTextContents()", json!(selector))),
        )
        .unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        self.child.wait().ok();
    }
}
