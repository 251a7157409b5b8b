groups:
  - name: bowline
    rules:
      - alert: BowlineDown
        expr: up{job="bowline"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} does not answer. Volumes keep working, but cannot be attached or mounted.'
      - alert: BowlinePoolUnhealthy
        expr: bowline_pool_unhealthy == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'Pool {{ $labels.pool }} on {{ $labels.node }}: {{ $labels.reason }}. Run `bowline doctor`.'
      - alert: BowlinePoolFilling
        expr: bowline_pool_used_bytes / bowline_pool_size_bytes > 0.85 and bowline_pool_thin_promised_bytes > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Pool {{ $labels.pool }} on {{ $labels.node }} is over 85% full, and its thin volumes get errors at 100%.'
      - alert: BowlineVolumeUnhealthy
        expr: bowline_volume_unhealthy{reason!="DirectIoLost"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }}: {{ $labels.reason }}. See the Events on the claim.'
      - alert: BowlineDirectIoLost
        expr: bowline_volume_unhealthy{reason="DirectIoLost"} == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} is cached twice, and slower than it could be.'
      - alert: BowlineVolumeFilling
        expr: bowline_volume_used_bytes / bowline_volume_size_bytes > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} is over 85% full. Raise its request.'
      - alert: BowlineCallsFailing
        expr: sum by (method, code) (rate(bowline_call_seconds_count{code=~"Internal|DataLoss|Unavailable"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.method }} keeps failing with {{ $labels.code }}. The log has the cause.'
      - alert: BowlineMovesFailing
        expr: increase(bowline_moves_total{outcome="failed"}[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'A volume cannot move. See the Events on its claim.'
      - alert: BowlineNodeFenced
        expr: increase(bowline_fences_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: 'A shared volume was taken from a node that had not let go.'
      - alert: BowlineCertificateEnding
        expr: bowline_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: 'The certificate of {{ $labels.instance }} ends within two weeks.'
