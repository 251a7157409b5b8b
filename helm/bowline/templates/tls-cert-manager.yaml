{{- if eq .Values.tls.source "certManager" }}
{{- /* A CA of its own: anyone who could get a certificate from a shared issuer could be the controller. */}}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "bowline.metadata" (list . "bowline-self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "bowline.metadata" (list . "bowline-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: Bowline CA
  secretName: bowline-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: bowline-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "bowline.metadata" (list . "bowline-ca") | nindent 2 }}
spec:
  ca: {secretName: bowline-ca}
{{- range $role, $secret := dict "controller" .Values.tls.controllerSecret "node" .Values.tls.nodeSecret }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "bowline.metadata" (list $ (printf "bowline-%s" $role)) | nindent 2 }}
spec:
  commonName: {{ $role }}.bowline.csi
  dnsNames: [{{ $role }}.bowline.csi]
  secretName: {{ $secret | quote }}
  usages: [digital signature, client auth{{ if eq $role "node" }}, server auth{{ end }}]
  privateKey: {algorithm: ECDSA}
  issuerRef: {name: bowline-ca}
{{- end }}
{{- end }}
