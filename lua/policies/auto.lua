-- The fastest plan that the search finds within the limit, over all four kinds of buffer.
local policy = {
  options = {
    recompute = true, -- false recomputes only what the script does
    reuse = true, -- false leaves all the work of its checkpoints to the script
    early = true, -- false runs all of the update when the script calls it
    cast = "none", -- for inference, a smaller dtype for the weights that are offloaded; results are then not exact
  },
}

function policy.plan(profile, options)
  if options.cast ~= "none" then
    for _, buffer in ipairs(profile.buffers) do offplan.cast(buffer, options.cast) end
  end
  offplan.search({recompute = options.recompute, reuse = options.reuse, early = options.early})
end

return policy
