use super::Trace;

fn rows(text: &str) -> Vec<(u128, u64, u64)> {
    let trace = Trace::parse(text, "trace").unwrap();
    let rows = trace.rows().iter();
    rows.map(|row| (row.arrival.as_millis(), row.call.input_tokens, row.call.output_tokens))
        .collect()
}

fn error(text: &str) -> String {
    Trace::parse(text, "trace").unwrap_err().to_string()
}

#[test]
fn every_known_export_reads_the_same() {
    for text in [
        "arrival_ms,input_tokens,output_tokens\n0,10,1\n1500,20,2\n",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n\
         2023-11-16 18:15:46.0000000,10,1\n2023-11-16 18:15:47.5000000,20,2",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,a,10,1,11\n6.5,b,20,2,22",
        r#"{"timestamp": 0, "input_length": 10, "output_length": 1, "hash_ids": [0, 1]}

           {"output_length": 2, "timestamp": 1500, "input_length": 20}"#,
        "time\tprompt_tokens\tcompletion_tokens\n\
         2024-05-10T02:00:00+02:00\t10\t1\n2024-05-10T00:00:01.5Z\t20\t2",
        "timestamp,input_tokens,output_tokens\n1715299200000,10.0,1\n1715299201500,20.0,2",
    ] {
        assert_eq!(rows(text), [(0, 10, 1), (1500, 20, 2)], "{text}");
    }
}

#[test]
fn a_spreadsheet_export_is_read_and_sorted() {
    let text =
        "\u{feff}\r\nOUTPUT_TOKENS; Input Tokens ;Time\r\n2;20;2,5\r\n\r\n;;\r\n1;\"10\";1\r\n";
    assert_eq!(rows(text), [(0, 10, 1), (1500, 20, 2)]);
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for line_end in ["\n", "\r\n"] {
        for bad in ["1,-5,1", "1,1.5,1", "1,1e30,1", "1,5", "soon,5,1", "NaN,5,1", "1e300,5,1"] {
            let lines = ["time,input_tokens,output_tokens", "0,1,1", "", "", bad];
            let message = error(&lines.join(line_end));
            assert!(message.starts_with("trace, line 5: "), "{bad}: {message}");
        }
    }
    let json = "{\"time\": 0, \"input_tokens\": 1, \"output_tokens\": 1}\n\n{\"time\": ";
    assert!(error(json).starts_with("trace, line 3: invalid JSON"));
}

#[test]
fn a_missing_column_lists_the_names_that_would_do() {
    let message = error("time,size,output_tokens\n0,1,1");
    assert!(message.contains("line 1") && message.contains("ContextTokens"), "{message}");
}

#[test]
fn a_trace_without_rows_is_refused() {
    for text in ["", "\n\n", "time,input_tokens,output_tokens\n"] {
        assert!(error(text).contains("has no rows"));
    }
}

#[test]
fn sessions_need_no_time_and_keep_their_order() {
    let text = "session_id,input_tokens,cached_input_tokens,output_tokens,duration_ms,think_ms\n\
                b,10,,1,500,\na,5,0,1,,0\nb,20,10,2,700,3000\n";
    let trace = Trace::parse(text, "trace").unwrap();
    let calls = crate::Workload::from(&trace).calls;
    let sizes =
        calls.iter().map(|call| (call.session_index, call.input_tokens, call.cached_tokens));
    assert_eq!(Vec::from_iter(sizes), [(Some(0), 10, 0), (Some(0), 20, 10), (Some(1), 5, 0)]);
    assert_eq!(
        (calls[1].duration.unwrap().as_millis(), calls[1].think_time.as_millis()),
        (700, 3000)
    );
    assert!(!trace.has_arrival_times() && calls[2].duration.is_none());
    assert!(
        error(&text.replace("20,10", "20,30")).contains("line 4: the cached token count is 30")
    );
    assert!(
        error(&format!("{text}Total,35,10,4,1200,3000"))
            .contains("line 5: the session is \"Total\"")
    );
    assert!(error(&text.replace("3000", "-1")).contains("line 4: the think time is \"-1\""));
}
