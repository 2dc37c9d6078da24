# For `promtool test rules`, which `make lint-delivery` runs.
rule_files: [../../deploy/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      # Engine 0 leaves its graphs after 20 minutes. Engine 1 has eager prefills, and few such decodes.
      - series: vllm:ascend_steps_total{model_name="m", engine="0", mode="graph", decode_only="true"}
        values: 0+900x20 18450+450x40
      - series: vllm:ascend_steps_total{model_name="m", engine="0", mode="eager", decode_only="true"}
        values: 0+0x20 450+450x40
      - series: vllm:ascend_steps_total{model_name="m", engine="1", mode="graph", decode_only="true"}
        values: 0+900x60
      - series: vllm:ascend_steps_total{model_name="m", engine="1", mode="eager", decode_only="true"}
        values: 0+50x60
      - series: vllm:ascend_steps_total{model_name="m", engine="1", mode="eager", decode_only="false"}
        values: 0+900x60
    alert_rule_test:
      - {eval_time: 25m, alertname: AscendDecodesOutsideGraphs, exp_alerts: []}
      - eval_time: 40m
        alertname: AscendDecodesOutsideGraphs
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m, engine: "0", decode_only: "true"}
            exp_annotations:
              summary: m runs 50% of its decode steps outside graphs.
  - interval: 1m
    input_series:
      # After three hours, "falls" drops from 70% to 35%. "quiet" does too, with almost no load.
      - series: vllm:spec_decode_num_drafts_total{model_name="falls", engine="0"}
        values: 0+600x240
      - series: vllm:spec_decode_num_accepted_tokens_per_pos_total{model_name="falls", engine="0", position="0"}
        values: 0+420x180 75810+210x59
      - series: vllm:spec_decode_num_drafts_total{model_name="quiet", engine="0"}
        values: 0+20x240
      - series: vllm:spec_decode_num_accepted_tokens_per_pos_total{model_name="quiet", engine="0", position="0"}
        values: 0+14x180 2527+7x59
      # A schedule lowers K, so the second position is no longer tried.
      - series: vllm:spec_decode_num_drafts_total{model_name="steady", engine="0"}
        values: 0+600x240
      - series: vllm:spec_decode_num_accepted_tokens_per_pos_total{model_name="steady", engine="0", position="0"}
        values: 0+420x240
      - series: vllm:spec_decode_num_accepted_tokens_per_pos_total{model_name="steady", engine="0", position="1"}
        values: 0+300x180 54000+0x59
    alert_rule_test:
      - {eval_time: 179m, alertname: AscendAcceptanceFalling, exp_alerts: []}
      - eval_time: 220m
        alertname: AscendAcceptanceFalling
        exp_alerts:
          - exp_labels: {severity: warning, model_name: falls}
            exp_annotations:
              summary: falls accepts under 80% of the first drafts that it did in the day before.
