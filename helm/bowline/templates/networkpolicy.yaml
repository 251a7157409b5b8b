{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "bowline.metadata" (list . "bowline-node") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "bowline.selector" "node" | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ .Values.node.peerPort }}
      from:
        - podSelector:
            matchLabels: {{- include "bowline.selector" "controller" | nindent 14 }}
        # Nodes pull images from each other.
        - podSelector:
            matchLabels: {{- include "bowline.selector" "node" | nindent 14 }}
    {{- if .Values.metrics.enabled }}
    - ports:
        - port: {{ .Values.metrics.port }}
    {{- end }}
{{- end }}
