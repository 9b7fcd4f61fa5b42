// DATABASE_URL=postgres://... npx vitest run --config examples/vitest.config.ts
import { fileURLToPath } from "node:url"
import { defineConfig } from "vitest/config"

const source = fileURLToPath(new URL("../src", import.meta.url))

// Your own project needs none of these aliases. They point at this repository's source.
export default defineConfig({
  resolve: {
    alias: [
      { find: /^#effect$/, replacement: `${source}/effect3/index.ts` },
      { find: /^#effect\/(.+)$/, replacement: `${source}/effect3/$1.ts` },
      { find: /^effect-connection-pool$/, replacement: `${source}/entries/index.ts` },
      { find: /^effect-connection-pool\/(.+)$/, replacement: `${source}/entries/$1.ts` }
    ]
  },
  test: { include: ["examples/**/*.test.ts"], testTimeout: 30_000, hookTimeout: 60_000 }
})
