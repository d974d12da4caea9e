# A patch for Argo CD's own ConfigMap:
#   kubectl -n argocd patch configmap argocd-cm --patch-file argocd-cm.yaml
# The scripts need no useOpenLibs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.triton-lora.dev_TritonPool: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator to read the spec."}
    end
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, stalled = conditions.Ready or {}, conditions.Stalled or {}
    if stalled.status == "True" then
      return {status = "Degraded", message = stalled.message}
    elseif ready.status == "True" then
      return {status = "Healthy", message = ready.message}
    end
    return {status = "Progressing", message = ready.message}
  resource.customizations.health.triton-lora.dev_BaseModel: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator to read the spec."}
    end
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, stalled = conditions.Ready or {}, conditions.Stalled or {}
    if stalled.status == "True" then
      return {status = "Degraded", message = stalled.message}
    elseif ready.status == "True" then
      return {status = "Healthy", message = ready.message}
    end
    return {status = "Progressing", message = ready.message}
  resource.customizations.health.triton-lora.dev_LoraAdapter: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator to read the spec."}
    end
    -- An annotation changes no generation, so the conditions may be from before a command.
    for _, command in ipairs({"promote", "abort", "retry"}) do
      local value = (obj.metadata.annotations or {})["triton-lora.dev/" .. command] or ""
      -- The operator keeps 200 characters of a value, and there is no string library to cut one.
      if #value > 0 and #value <= 200 and value ~= (status.acknowledged or {})[command] then
        return {status = "Progressing", message = "Waiting for the operator to " .. command .. "."}
      end
    end
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready, stalled = conditions.Ready or {}, conditions.Stalled or {}
    if stalled.status == "True" then
      return {status = "Degraded", message = stalled.message}
    elseif ready.status == "True" then
      return {status = "Healthy", message = ready.message}
    elseif ready.reason == "Paused" or ready.reason == "Suspended" then
      return {status = "Suspended", message = ready.message}
    end
    return {status = "Progressing", message = ready.message}
  resource.customizations.actions.triton-lora.dev_LoraAdapter: |
    discovery.lua: |
      local status = obj.status or {}
      local stalled = false
      for _, condition in ipairs(status.conditions or {}) do
        stalled = stalled or (condition.type == "Stalled" and condition.status == "True")
      end
      -- After an edit, the status still names the revision of the spec before.
      local current = status.observedGeneration == obj.metadata.generation
      local suspended = obj.spec.suspend == true
      local underWay = current and status.candidate ~= nil and status.failure == nil
      local progress = status.progress or {}
      local step = (progress.steps or {})[(progress.passed or 0) + 1]
      local staged = underWay and not suspended and step ~= nil
      return {
        ["promote"] = {disabled = not (staged and step.replicas == nil)},
        ["promote-full"] = {disabled = not staged},
        ["abort"] = {disabled = not underWay},
        ["retry"] = {disabled = not (current and stalled and not suspended)},
        ["suspend"] = {disabled = suspended},
        ["resume"] = {disabled = not suspended},
      }
    # The operator acts once on each new value. The resource version changes with every write, the
    # annotation's own included, so it makes each value new.
    definitions:
      - name: promote
        action.lua: |
          local candidate = (obj.status or {}).candidate or error("no rollout is under way", 0)
          obj.metadata.annotations = obj.metadata.annotations or {}
          obj.metadata.annotations["triton-lora.dev/promote"] =
            candidate.id .. "/" .. obj.metadata.resourceVersion
          return obj
      - name: promote-full
        action.lua: |
          local candidate = (obj.status or {}).candidate or error("no rollout is under way", 0)
          obj.metadata.annotations = obj.metadata.annotations or {}
          obj.metadata.annotations["triton-lora.dev/promote"] =
            candidate.id .. "/full/" .. obj.metadata.resourceVersion
          return obj
      - name: abort
        action.lua: |
          local candidate = (obj.status or {}).candidate or error("no rollout is under way", 0)
          obj.metadata.annotations = obj.metadata.annotations or {}
          obj.metadata.annotations["triton-lora.dev/abort"] =
            candidate.id .. "/" .. obj.metadata.resourceVersion
          return obj
      - name: retry
        action.lua: |
          -- A source that was refused has no revision to name.
          local revision = (obj.status or {}).target or "any"
          obj.metadata.annotations = obj.metadata.annotations or {}
          obj.metadata.annotations["triton-lora.dev/retry"] =
            revision .. "/" .. obj.metadata.resourceVersion
          return obj
      - name: suspend
        action.lua: |
          obj.spec.suspend = true
          return obj
      - name: resume
        action.lua: |
          obj.spec.suspend = nil
          return obj
