export * as PoolHttp from "../PoolHttp.js"
