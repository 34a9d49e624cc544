// A server whose requests fan out to threads, and an open-loop client for it.
//
//	fanout serve
//	fanout ask SECONDS SPIKE SEED    prints each request's latency in milliseconds
package main

import (
	"fmt"
	"log"
	"math/rand"
	"net/http"
	"os"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"
	"unsafe"
)

const (
	address     = "127.0.0.1:8080"
	threads     = 8
	workEach    = 3 * time.Millisecond
	steadyRate  = 5 // requests a second
	spikeEvery  = 4 * time.Second
	threadClock = 3 // CLOCK_THREAD_CPUTIME_ID
)

func cpuTime() time.Duration {
	var now syscall.Timespec
	syscall.RawSyscall(syscall.SYS_CLOCK_GETTIME, threadClock, uintptr(unsafe.Pointer(&now)), 0)
	return time.Duration(now.Nano())
}

// The work is sized by CPU time, so it does not depend on the emulator's speed.
func work() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for end := cpuTime() + workEach; cpuTime() < end; {
	}
}

func atOnce(count int, job func(int)) {
	var all sync.WaitGroup
	all.Add(count)
	for n := 0; n < count; n++ {
		go func(n int) { defer all.Done(); job(n) }(n)
	}
	all.Wait()
}

// A request is sent when it is due, whatever the earlier ones do, and its latency counts from then.
func ask(length time.Duration, spike int, seed int64) {
	chance, due := rand.New(rand.NewSource(seed)), []time.Duration{}
	for at := time.Duration(0); at < length; at += time.Duration(chance.ExpFloat64() * 1e9 / steadyRate) {
		due = append(due, at)
	}
	for at := spikeEvery / 2; at < length; at += spikeEvery {
		for n := 0; n < spike; n++ {
			due = append(due, at)
		}
	}
	client := http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: len(due)}}
	get := func(path string) {
		answer, err := client.Get("http://" + address + path)
		if err != nil {
			log.Fatal(err)
		}
		answer.Body.Close()
	}
	atOnce(2*spike, func(int) { get("/connect") })
	began, latencies := time.Now(), make([]float64, len(due))
	atOnce(len(due), func(n int) {
		time.Sleep(time.Until(began.Add(due[n])))
		get("/")
		latencies[n] = float64(time.Since(began)-due[n]) / 1e6
	})
	for _, one := range latencies {
		fmt.Println(one)
	}
}

func main() {
	if len(os.Args) == 5 && os.Args[1] == "ask" {
		seconds, _ := strconv.Atoi(os.Args[2])
		spike, _ := strconv.Atoi(os.Args[3])
		seed, _ := strconv.ParseInt(os.Args[4], 10, 64)
		ask(time.Duration(seconds)*time.Second, spike, seed)
		return
	}
	http.HandleFunc("/", func(http.ResponseWriter, *http.Request) { atOnce(threads, func(int) { work() }) })
	// The wait makes the client open a connection for each of these, and keep it for the spikes.
	http.HandleFunc("/connect", func(http.ResponseWriter, *http.Request) { time.Sleep(time.Second) })
	log.Fatal(http.ListenAndServe(address, nil))
}
