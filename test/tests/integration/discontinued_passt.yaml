# In place of KubeVirt's admission webhook.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: discontinued-passt
spec:
  matchConstraints:
    resourceRules:
    - {apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachines], operations: [CREATE]}
  validations:
  - expression: "!object.?spec.?template.?spec.?domain.?devices.?interfaces.orValue([]).exists(it, has(it.passt))"
    message: the passt binding is discontinued
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: discontinued-passt
spec:
  policyName: discontinued-passt
  validationActions: [Deny]
