# Prometheus rules. docs/production.md says what to do when one fires.
groups:
  - name: vllm-ascend
    rules:
      - alert: AscendDecodesOutsideGraphs
        # A few are normal: under a schedule, for example, each change of K costs a step.
        expr: |
          sum without (mode) (rate(vllm:ascend_steps_total{decode_only="true", mode="eager"}[5m]))
            / sum without (mode) (rate(vllm:ascend_steps_total{decode_only="true"}[5m]))
          > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} runs {{ $value | humanizePercentage }} of its decode steps outside graphs."

      # The first position, because a schedule or adaptive verification changes how many others
      # are tried. Over all replicas, so that a new pod is compared with the ones before it.
      - record: model_name:first_drafts_accepted:rate15m
        expr: sum by (model_name) (rate(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[15m]))
      - record: model_name:drafts:rate15m
        expr: sum by (model_name) (rate(vllm:spec_decode_num_drafts_total[15m]))
      - alert: AscendAcceptanceFalling
        expr: |
          (model_name:first_drafts_accepted:rate15m / model_name:drafts:rate15m)
            / (
              sum_over_time(model_name:first_drafts_accepted:rate15m[1d] offset 1h)
                / sum_over_time(model_name:drafts:rate15m[1d] offset 1h)
            )
          < 0.8
          and model_name:drafts:rate15m > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} accepts under 80% of the first drafts that it did in the day before."
