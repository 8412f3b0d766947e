# Log what service accounts ask for, so that tests can count their watches and writes.
apiVersion: audit.k8s.io/v1
kind: Policy
rules:
- {level: Metadata, userGroups: ["system:serviceaccounts"]}
