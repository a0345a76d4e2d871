//! `fencectl mcp`, called by the protocol's own client SDK.

use crate::support::{Fence, patience, wait_until};
use rmcp::model::{CallToolRequest, CallToolRequestParams, CallToolResult};
use rmcp::service::{PeerRequestOptions, RunningService};
use rmcp::transport::TokioChildProcess;
use rmcp::{RoleClient, ServiceExt};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

type Client = RunningService<RoleClient, ()>;

async fn connect(fence: &Fence) -> (Client, Pid) {
    let server = tokio::process::Command::from(fence.ctl(&["mcp", "--name=tool"]));
    let transport = TokioChildProcess::new(server).unwrap();
    let pid = Pid::from_raw(transport.id().unwrap() as i32).unwrap();
    (().serve(transport).await.unwrap(), pid)
}

fn shell(arguments: Value) -> CallToolRequestParams {
    CallToolRequestParams::new("shell").with_arguments(arguments.as_object().unwrap().clone())
}

async fn call(client: &Client, arguments: Value) -> (CallToolResult, Value) {
    let result = tokio::time::timeout(patience(), client.call_tool(shell(arguments)))
        .await
        .unwrap()
        .unwrap();
    let reply = result.structured_content.clone().unwrap_or_default();
    (result, reply)
}

fn text(result: &CallToolResult) -> &str {
    &result.content[0].as_text().unwrap().text
}

fn await_end(fence: &Fence) {
    wait_until("the session to end", || fence.get("/v1/sessions/tool").json()["state"] == "ended");
}

#[tokio::test]
async fn the_tool_runs_commands_and_reports_their_violations() {
    let fence = Fence::start();
    fence.write("~/.bash_history", "decoy");
    let (client, _) = connect(&fence).await;
    let tools = client.list_all_tools().await.unwrap();
    let names: Vec<_> = tools.iter().map(|tool| &*tool.name).collect();
    assert_eq!(names, ["edit_file", "read_file", "shell", "write_file"]);
    assert_eq!(tools[2].input_schema["required"], json!(["command"]));
    assert!(tools.iter().all(|tool| tool.output_schema.is_some()));

    let (result, reply) = call(&client, json!({"command": "cat ~/.bash_history"})).await;
    assert_eq!((result.is_error, &reply["exit_code"]), (Some(true), &json!(1)));
    assert_eq!(reply["violations"][0]["rule"], "shell-history");
    assert!(
        text(&result).contains("[shell-history]: History files")
            && !text(&result).contains("decoy")
    );

    let arguments = json!({"command": "mkdir d; tee d/note; sleep 600 &", "stdin": "kept"});
    let (result, reply) = call(&client, arguments).await;
    assert_eq!((result.is_error, &reply["violations"]), (Some(false), &json!([])));
    let (_, reply) =
        call(&client, json!({"command": "cat note; pgrep -c sleep", "cwd": "d"})).await;
    assert_eq!(reply["stdout"], "kept1\n");

    client.cancel().await.unwrap();
    await_end(&fence);
}

#[tokio::test]
async fn long_output_slow_commands_and_bad_calls_get_an_answer() {
    let fence = Fence::start();
    let (client, _) = connect(&fence).await;
    let (_, reply) = call(&client, json!({"command": "seq 1000000"})).await;
    let stdout = reply["stdout"].as_str().unwrap();
    assert!(stdout.starts_with("1\n2\n") && stdout.ends_with("\n1000000\n"));
    assert_eq!(reply["truncated"], true);
    let flood =
        "head -c99999 /dev/zero | tee /dev/stderr; for i in {1..99}; do cat ~/.ssh/$i; done";
    for command in ["seq 1000000", flood] {
        let (result, reply) = call(&client, json!({"command": command})).await;
        assert!(
            (15_000..=24_000).contains(&reply.to_string().len()) && text(&result).len() <= 24_000
        );
    }

    let (_, reply) = call(&client, json!({"command": "sleep 600", "timeout_seconds": 1})).await;
    assert_eq!((&reply["exit_code"], &reply["timed_out"]), (&json!(124), &json!(true)));
    assert!(!text(&call(&client, json!({"command": "exit 124"})).await.0).contains("timed out"));
    let (result, _) = call(&client, json!({"command": "a\0b"})).await;
    assert!(result.is_error == Some(true) && text(&result).contains("zero byte"));
    let unknown = client.call_tool(shell(json!({"cmd": "true"}))).await;
    assert!(unknown.is_err() || unknown.unwrap().is_error == Some(true));
}

#[tokio::test]
async fn cancelling_kills_the_command_and_killing_the_server_ends_the_session() {
    let fence = Fence::start();
    let (client, server) = connect(&fence).await;
    let request = CallToolRequest::new(shell(json!({"command": "sleep 600"})));
    let pending = client.send_cancellable_request(request.into(), PeerRequestOptions::no_options());
    let pending = pending.await.unwrap();
    let until = |test: &str| json!({"command": format!("until {test} pgrep -x sleep; do :; done")});
    call(&client, until("")).await;
    pending.cancel(None).await.unwrap();
    assert_eq!(call(&client, until("!")).await.1["exit_code"], 0);

    kill_process(server, Signal::KILL).unwrap();
    await_end(&fence);
}
