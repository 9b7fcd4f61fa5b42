import { fileURLToPath } from "node:url"
import { defineConfig } from "vitest/config"

const source = fileURLToPath(new URL("src", import.meta.url))
const needServers = ["test/{session,differential,postgres,mysql,sql,http,examples}/**/*.test.ts"]

export default defineConfig({
  resolve: {
    alias: [
      { find: /^#effect$/, replacement: `${source}/effect3/index.ts` },
      { find: /^#effect\/(.+)$/, replacement: `${source}/effect3/$1.ts` },
      { find: /^effect-connection-pool$/, replacement: `${source}/entries/index.ts` },
      { find: /^effect-connection-pool\/(.+)$/, replacement: `${source}/entries/$1.ts` }
    ]
  },
  test: {
    testTimeout: 60_000,
    maxConcurrency: 16,
    hookTimeout: 120_000,
    projects: [
      { extends: true, test: { name: "unit", include: ["test/**/*.test.ts"], exclude: needServers } },
      { extends: true, test: { name: "servers", include: needServers, globalSetup: "test/support/install.ts" } }
    ]
  }
})
