{{- define "bowline.metricsMetadata" -}}
{{ include "bowline.metadata" (list . "bowline") }}
  {{- range $key, $value := .Values.metrics.labels }}
  {{ $key | quote }}: {{ $value | quote }}
  {{- end }}
{{- end }}

{{- with .Values.metrics }}
{{- if and (not .enabled) (or .serviceMonitor .rules .dashboard) }}
  {{- fail "metrics.serviceMonitor, rules and dashboard need metrics.enabled" }}
{{- end }}
{{- if .enabled }}
apiVersion: v1
kind: Service
metadata: {{- include "bowline.metadata" (list $ "bowline-metrics") | nindent 2 }}
spec:
  clusterIP: None
  # Of these, only the controller's and the node plugin's pods have the port.
  selector: {app.kubernetes.io/name: bowline}
  ports:
    - {name: metrics, port: {{ .port }}, targetPort: metrics}
{{- end }}
{{- if .serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "bowline.metricsMetadata" $ | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: bowline}
  endpoints:
    # A volume's namespace is its claim's, and not the driver's.
    - {port: metrics, honorLabels: true}
{{- end }}
{{- if .rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "bowline.metricsMetadata" $ | nindent 2 }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "bowline.metricsMetadata" $ | nindent 2 }}
    grafana_dashboard: "1"
data:
  bowline.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
