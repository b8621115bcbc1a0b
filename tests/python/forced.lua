-- Every move that the search is free to leave out: no result of a checkpoint is dropped, and all updates are early.
local policy = {options = {offload = true, recompute = false}}

function policy.plan(profile, options)
  for _, result in ipairs(profile.results) do
    (options.offload and offplan.offload or offplan.keep)(result)
  end
  for _, buffer in ipairs(profile.buffers) do
    if options.recompute and buffer.recipe then offplan.recompute(buffer) end
  end
  offplan.search({recompute = false, early = 1})
end

return policy
