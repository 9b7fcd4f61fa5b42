import { availableParallelism } from "node:os"
import { fileURLToPath } from "node:url"
import { defineConfig, type Plugin } from "vitest/config"
import { buildPage } from "./scripts/buildPage.js"
import { SlowFirstSequencer } from "./test/support/SlowFirstSequencer.js"

buildPage()

const root = fileURLToPath(new URL(".", import.meta.url))
const needServers = "test/{session,differential,postgres,mysql,promise,sql,http,examples}/**/*.test.ts"
/** These import no Effect, start processes for both versions, or test what runs in a browser. */
const runOnce = [
  "test/{core,protocol,sqltext,examples}/**",
  "test/options/urls.test.ts",
  "test/*/internals.test.ts",
  "test/http/page*.test.ts"
]
/**
 * These test how the pool talks to servers and drivers, which is the same code on both versions. Other suites cover
 * Effect 4's SQL clients, also behind PgBouncer. With TEST_BOTH_VERSIONS=1 these run on Effect 4 too.
 */
const sameOnBoth = [
  "test/differential/{differential,migrations}.test.ts",
  "test/mysql/{proxies,sessions}.test.ts",
  "test/postgres/{pooler,proofs,proxies,sequences,setUp}.test.ts",
  "test/promise/{borrowedClient,pgLibraries}.test.ts",
  "test/session/{budget,cancelling,connecting,distance,handover,partitions,refusedWrites}.test.ts"
]
const notOn4 = process.env.TEST_BOTH_VERSIONS ? runOnce : [...runOnce, ...sameOnBoth]

/** Effect 4 is installed in the `v4` workspace. */
const fromWorkspace: Plugin = {
  name: "effect-4",
  enforce: "pre",
  resolveId(id) {
    return /^@?effect(\/|$)/.test(id) ? this.resolve(id, `${root}v4/package.json`, { skipSelf: true }) : null
  }
}

/** Vitest 3.2 can end a run with "Terminating worker thread" when it stops idle workers that it has reused. */
const keepIdleWorkers: Plugin = {
  name: "keep-idle-workers",
  configureVitest({ vitest: { config } }) {
    config.minWorkers = config.maxWorkers
  }
}

export const project = (version: 3 | 4, kind: "unit" | "servers") => ({
  plugins: [keepIdleWorkers, ...(version === 4 ? [fromWorkspace] : [])],
  resolve: {
    alias: [
      ...(version === 4 ? [{ find: "@effect/vitest", replacement: `${root}test/support/effect4/vitest.ts` }] : []),
      { find: /^#effect$/, replacement: `${root}src/effect${version}/index.ts` },
      { find: /^#effect\/(.+)$/, replacement: `${root}src/effect${version}/$1.ts` },
      { find: /^#support\/(.+)$/, replacement: `${root}test/support/effect${version}/$1.ts` },
      { find: /^effect-connection-pool$/, replacement: `${root}src/entries/index.ts` },
      { find: /^effect-connection-pool\/(.+)$/, replacement: `${root}src/entries/$1.ts` }
    ]
  },
  test: {
    name: `${kind}-${version}`,
    include: [kind === "unit" ? "test/**/*.test.ts" : needServers],
    exclude: [...(kind === "unit" ? [needServers] : []), ...(version === 4 ? notOn4 : ["**/effect4.test.ts"])],
    globalSetup: kind === "unit" ? [] : "test/support/globalSetup.ts",
    setupFiles: ["test/support/freshModules.ts", "test/support/skipNotRun.ts"],
    sequence: { setupFiles: "list" as const },
    testTimeout: 120_000,
    maxConcurrency: 16,
    hookTimeout: 120_000
  }
})

export default defineConfig({
  test: {
    silent: "passed-only",
    reporters: ["default", "./test/support/NotRunReporter.ts"],
    // Every file makes the database `app` anew, so files take turns on a server that the environment points at.
    fileParallelism: !process.env.TEST_POSTGRES_URL && !process.env.TEST_MYSQL_URL,
    // Most tests wait for a server or a timer, so it pays to run more files than there are cores.
    maxWorkers: Math.min(2 * availableParallelism() + 1, 12),
    // See test/support/freshModules.ts.
    isolate: false,
    // A larger young generation saves a tenth of the processor time in tests that run many fibers.
    poolOptions: { forks: { execArgv: ["--max-semi-space-size=64"] } },
    sequence: { sequencer: SlowFirstSequencer },
    projects: [project(3, "unit"), project(4, "unit"), project(3, "servers"), project(4, "servers")]
  }
})
